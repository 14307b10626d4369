"""`foregone serve`: runs the service, its workers, background jobs and the admin port until a stop signal."""

import shlex
import sys
from contextlib import AsyncExitStack

from proxy.admin import create_admin_app
from proxy.admin.address import publish_address
from proxy.admin.listener import serve_app
from proxy.admin.metrics import Metrics
from proxy.improve import auto
from proxy.relay.service import Service, open_service
from proxy.server.scheduler import run_background_jobs
from proxy.server.workers.parent import Workers
from proxy.state.prices import start_catalog_import
from proxy.state.settings import Settings
from proxy.system.process import create_stop_event, raise_open_file_limit, tune_runtime
from proxy.system.sockets import bind, bind_worker_sockets, get_socket_url


async def serve_until_stopped(settings: Settings) -> None:
    """Components stop in reverse order: those that accept new work, then open streams, then the ledger."""
    improve_spec = auto.load_configured_spec(settings)
    stop = create_stop_event()
    raise_open_file_limit()
    async with AsyncExitStack() as stack:
        listener, *worker_listeners = map(
            stack.enter_context, bind_worker_sockets(settings.host, settings.port, settings.workers)
        )
        admin = stack.enter_context(bind(settings.admin_host, settings.admin_port))
        workers = await stack.enter_async_context(Workers(settings, worker_listeners))
        service = await stack.enter_async_context(open_service(settings, echo=True, listener=listener))
        metrics = Metrics(service.ledger)
        await workers.start(metrics)
        await stack.enter_async_context(
            run_background_jobs(service, [auto.create_job(service, improve_spec)] if improve_spec else [])
        )
        await stack.enter_async_context(serve_app(create_admin_app(service, metrics), admin))
        stack.enter_context(publish_address(settings.state_dir, get_socket_url(admin)))
        sys.stderr.write(_format_banner(service, get_socket_url(admin)))
        tune_runtime()
        start_catalog_import()
        await stop.wait()
        workers.stop()  # Immediately: Ctrl-C also reached the workers, which must not be restarted.


def _format_banner(service: Service, admin_url: str) -> str:
    return (
        f"Foregone is ready. Set your agent's base URL to {service.url}{service.relay.upstream.agent_path}\n"
        f"The panel, /metrics and /api are at {admin_url} behind a token. To open the panel, run:\n"
        f"  {shlex.join(['foregone', 'panel', '--state-dir', str(service.settings.state_dir.absolute())])}\n"
        f"{_describe_renewal(service.settings)}"
    )


def _describe_renewal(settings: Settings) -> str:
    """Users must know that Foregone makes billed requests of its own."""
    if not settings.enabled or settings.cache_renewal == "off":
        return ""
    period = "while a tool runs" + (" and after a final answer" if settings.cache_renewal == "idle" else "")
    return (
        f"Cache renewal is on: {period}, Foregone repeats the last request to Anthropic's models, "
        'at the price of a cache read. Set cache_renewal = "off" to stop it.\n'
    )
