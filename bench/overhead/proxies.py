"""Start each proxy, and read the CPU time and memory of its processes."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
PEERS = ROOT / ".peers"
PROVIDER = "http://127.0.0.1:9000"
# A wake-up costs twice as much across cores as within one, so each process is pinned to a core.
LOAD_CORE, PROXY_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))

_OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "LITELLM_TELEMETRY_DISABLED": "true"} | {
    f"LITELLM_LOCAL_{name}": "True"
    for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
}
_NGINX = """daemon off; user root; pid nginx.pid; events { worker_connections 4096; }
http { access_log off; client_max_body_size 64m;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  upstream provider { server 127.0.0.1:9000; keepalive 64; }
  server { listen 127.0.0.1:8003; location / { proxy_pass http://provider; proxy_http_version 1.1;
    proxy_set_header Connection ""; proxy_buffering off; proxy_request_buffering off; } } }"""
_LITELLM = f"""general_settings: {{master_key: sk-dummy}}
model_list:
  - {{model_name: gpt-4o, litellm_params: {{model: openai/gpt-4o, api_base: "{PROVIDER}/v1", api_key: dummy}}}}
  - {{model_name: claude-sonnet-4-5,
     litellm_params: {{model: anthropic/claude-sonnet-4-5, api_base: "{PROVIDER}", api_key: dummy}}}}"""


@dataclass
class Proxy:
    name: str
    port: int
    command: str
    files: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def build_headers(self, dialect):
        portkey_headers = {"x-portkey-provider": "anthropic" if dialect == "messages" else "openai"}
        portkey_headers |= {"x-portkey-custom-host": f"{PROVIDER}/v1"}
        key = {"x-api-key": "sk-dummy", "anthropic-version": "2023-06-01"} if dialect == "messages" else {}
        common = {"authorization": "Bearer sk-dummy", "content-type": "application/json"} | key
        return common | (portkey_headers if self.name == "portkey" else {})

    async def start(self, directory):
        (directory := directory / self.name).mkdir()
        for name, text in self.files.items():
            (directory / name).write_text(text)
        environment = os.environ | _OFFLINE | {"PYTHONPATH": str(ROOT)} | self.environment
        command = self.command.format(python=sys.executable, peers=PEERS, port=self.port, provider=PROVIDER).split()
        self.process = _spawn(command, directory, environment, LOAD_CORE if self is MOCK else PROXY_CORE)
        async with asyncio.timeout(300):
            while not await self._is_listening():
                assert self.process.poll() is None, (directory / "log").read_text()
                await asyncio.sleep(0.05)

    def stop(self):
        with suppress(AttributeError, ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def get_cpu_seconds(self):
        # Linux's id of a process's CPU clock, as clock_getcpuclockid(3) makes it.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._list_pids())

    def describe_memory(self):
        rows = [Path(f"/proc/{pid}/statm").read_text().split() for pid in self._list_pids()]
        mib = os.sysconf("SC_PAGE_SIZE") / 1024**2
        resident, shared = (sum(int(row[column]) for row in rows) * mib for column in (1, 2))
        return f"{resident:.0f} MiB, of which {shared:.0f} are shared libraries and other files"

    def _list_pids(self):
        pids = [self.process.pid]
        for pid in pids:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(FileNotFoundError, ProcessLookupError):
                    pids += map(int, children.read_text().split())
        return pids

    async def _is_listening(self):
        with suppress(OSError):
            (await asyncio.open_connection("127.0.0.1", self.port))[1].close()
            return True
        return False


def _spawn(command, directory, environment, core):
    command = ["taskset", "--cpu-list", str(core), *command]
    with (directory / "log").open("w") as log:
        return subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log, start_new_session=True)


def _build_headroom_environment():
    tokenizers = next(PEERS.glob("litellm/lib/*/site-packages/litellm/litellm_core_utils/tokenizers"), "")
    switches = {f"HEADROOM_{name}": "off" for name in ("BEACON", "TELEMETRY", "UPDATE_CHECK")}
    return switches | {"HEADROOM_OFFLINE": "1", "TIKTOKEN_CACHE_DIR": str(tokenizers)}


def _define_foregone(name, port, **settings):
    command = "{python} -m proxy serve --upstream {provider}/v1 --harness json --state-dir state --port {port}"
    return Proxy(name, port, f"{command} --admin-port 0", environment={"FOREGONE_BACKOFF": "0"} | settings)


MOCK = Proxy("provider", 9000, "{python} -m bench.overhead.provider {port}")
# Foregone's own malloc thresholds. Without them, heap layout can triple the relay's cost for a large body.
_REUSED_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(8 << 20), "MALLOC_TRIM_THRESHOLD_": str(16 << 20)}
RELAY = Proxy("relay", 8001, "{python} -m bench.overhead.relay {port} {provider}", environment=_REUSED_PAGES)
FOREGONE = _define_foregone("foregone", 8787)
TRIMMING = _define_foregone("trimming", 8797, FOREGONE_TRIM="1")
PASSTHROUGH = _define_foregone("passing", 8807, FOREGONE_HOLDOUT="1")
PEER_PROXIES = [
    Proxy("nginx", 8003, "{peers}/nginx/usr/sbin/nginx -e stderr -p . -c nginx.conf", {"nginx.conf": _NGINX}),
    Proxy(
        "vllm-router",
        8009,
        "{peers}/vllm-router/bin/python -m vllm_router.launch_router --host 127.0.0.1 --port {port}"
        " --worker-urls {provider} --policy round_robin --prometheus-host 127.0.0.1",
    ),
    Proxy(
        "portkey",
        8005,
        "{peers}/runtime/bin/node {peers}/portkey/node_modules/@portkey-ai/gateway/build/start-server.js"
        " --port={port} --headless",
    ),
    Proxy(
        "headroom",
        8006,
        "{peers}/headroom/bin/headroom proxy --port {port} --openai-api-url {provider} --anthropic-api-url {provider}"
        " --no-telemetry --no-rate-limit --no-cache --no-subscription-tracking --disable-kompress",
        environment=_build_headroom_environment(),
    ),
    Proxy(
        "litellm",
        8002,
        "{peers}/litellm/bin/litellm --config config.yaml --host 127.0.0.1 --port {port}",
        {"config.yaml": _LITELLM},
    ),
]
