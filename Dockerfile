# Any image with Python 3.14 or later, and its venv module, as python3.
ARG BASE=docker.io/library/python:3.15-slim

FROM ${BASE} AS build
RUN python3 -m venv --without-pip /opt/foregone && python3 -m venv /opt/installer
COPY . /source
RUN /opt/installer/bin/pip --python /opt/foregone/bin/python install --no-cache-dir "/source[postgres]"

FROM ${BASE}
COPY --from=build /opt/foregone /opt/foregone
# Group 0 too, for platforms that pick the user themselves.
RUN mkdir -m 0770 /state && chown 10001:0 /state
# Both ports take any address of the container. Only those that you publish can be reached from outside its network.
ENV PATH=/opt/foregone/bin:$PATH \
    TMPDIR=/state \
    FOREGONE_STATE_DIR=/state \
    FOREGONE_HOST=0.0.0.0 \
    FOREGONE_ADMIN_HOST=0.0.0.0
USER 10001:10001
VOLUME /state
EXPOSE 8787 8788
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-m", "proxy.ready"]
ENTRYPOINT ["foregone", "serve"]
