"""The panel's static files and its login page.

A browser cannot add a header to a script request, so the files are served under a path derived from the token.
"""

import base64
import hashlib
import re
from pathlib import Path

from aiohttp import web

from proxy.admin.auth import derive_token
from proxy.admin.replies import require_found

_STATIC = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css"}


class StaticFiles:
    def __init__(self, token: str) -> None:
        self._index_html = (_STATIC / "index.html").read_text(encoding="utf-8")
        self._files = {path.name: path.read_bytes() for path in sorted(_STATIC.iterdir()) if path.suffix in _TYPES}
        self.names = list(self._files)
        # The key changes with the file contents, so a browser can cache the files indefinitely.
        self.key = derive_token(token, f"static/{hashlib.sha256(b''.join(self._files.values())).hexdigest()}")
        self.policy = (
            f"script-src 'self' {self._hash_inline_element('script')};"
            f" style-src 'self' {self._hash_inline_element('style')}; default-src 'none';"
            " connect-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
            "require-trusted-types-for 'script'; trusted-types 'none'"
        )

    def _hash_inline_element(self, tag: str) -> str:
        (source,) = re.findall(f"<{tag}[^>]*>(.*?)</{tag}>", self._index_html, re.DOTALL)
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    def build_index_response(self, status: int) -> web.Response:
        return web.Response(text=self._index_html, status=status, content_type="text/html")

    async def serve_file(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return web.Response(
            body=require_found(self._files.get(name), "file"),
            content_type=_TYPES[Path(name).suffix],
            charset="utf-8",
            headers={"Cache-Control": "private, max-age=604800, immutable"},
        )
