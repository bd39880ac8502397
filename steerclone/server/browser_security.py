"""The origin check and the response headers that the dashboard and the editor share."""

import flask

_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",  # the page's URL may contain the access token
    "X-Content-Type-Options": "nosniff",
}


def add_browser_security(app: flask.Flask) -> None:
    """Make `app` reject requests from other origins, and forbid browsers to cache or embed its responses."""
    app.before_request(_reject_cross_origin_request)
    app.after_request(_add_response_headers)


def _reject_cross_origin_request() -> None:
    request = flask.request
    is_cross_site = request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
    has_other_origin = request.origin not in (None, request.host_url.rstrip("/"))
    if request.path != "/" and (is_cross_site or has_other_origin):
        flask.abort(403)


def _add_response_headers(response: flask.Response) -> flask.Response:
    response.headers.update(_RESPONSE_HEADERS)
    return response
