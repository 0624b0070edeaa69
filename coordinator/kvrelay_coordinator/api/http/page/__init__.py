"""The live page's files. They hold no data, so they need no key, and they may load nothing from elsewhere."""

from importlib import resources

from starlette.responses import Response

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_ASSETS = (
    "style.css",
    "icon.svg",
    "main.js",
    "api.js",
    "dom.js",
    "cluster.js",
    "models.js",
    "requests.js",
    "prompt.js",
)

# By path.
FILES = {"/": "index.html", **{f"/live/{name}": name for name in _ASSETS}}


def file_response(name: str) -> Response:
    content = resources.files(__name__).joinpath(name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])
