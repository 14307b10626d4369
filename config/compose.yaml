# UPSTREAM=https://api.openai.com/v1 docker compose -f config/compose.yaml up -d
#
# An agent on this machine then uses http://127.0.0.1:8787/v1, and one in this file http://foregone:8787/v1.
name: foregone

services:
  foregone:
    build: ..
    image: foregone
    environment:
      FOREGONE_UPSTREAM: ${UPSTREAM:?the base URL that your agent used before}
    ports:
      - "127.0.0.1:8787:8787"
      - "127.0.0.1:8788:8788"
    volumes:
      - state:/state
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than drain_timeout, so that streams finish and the chain is closed.
    stop_grace_period: 35s
    restart: unless-stopped

volumes:
  state:
