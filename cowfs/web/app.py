"""The page's HTTP routes.

They forward its requests to the daemon, and prepare diffs and files for display.
"""

import json
import logging
import os
import socket
from collections.abc import Callable
from typing import Any

from flask import Blueprint, Flask, Response, redirect, render_template, request
from flask.typing import ResponseReturnValue
from waitress import server as waitress
from werkzeug.exceptions import HTTPException

from cowfs.daemon import known_workspaces
from cowfs.errors import CowfsError
from cowfs.protocol import api
from cowfs.protocol.past_results import Committed
from cowfs.web import contents
from cowfs.web.diffs import with_hunks, with_tokens
from cowfs.web.guard import Guard, add_headers
from cowfs.web.workspace import OpenWorkspace, OpenWorkspaces

_READS = "any(versions, forks, 'quarantine.list')"
_RESTORES = "any(undo, restore, redo, adopt, 'quarantine.restore')"
_HTTP_STATUS = {"forbidden": 403, "busy": 409, "plan_changed": 409, "internal": 500}
_MAX_REQUEST_BYTES = 1 << 20
_HUNKS = {"hunks": True, "binary": False, "max_bytes": 4 << 20}
_BLAME_LINES = 500
_POLL_SECONDS = 2.0
_THREADS = 12


def create_server(
    workspaces: OpenWorkspaces, guard: Guard, listener: socket.socket
) -> waitress.BaseWSGIServer | waitress.MultiSocketServer:
    logging.getLogger("waitress").setLevel(logging.ERROR)
    return waitress.create_server(
        _create_app(workspaces, guard),
        sockets=[listener],
        threads=_THREADS,
        max_request_body_size=_MAX_REQUEST_BYTES,
    )


def _create_app(workspaces: OpenWorkspaces, guard: Guard) -> Flask:
    app = Flask(__name__, static_url_path=f"/{guard.token}/static")
    app.after_request(add_headers)
    app.register_error_handler(CowfsError, _refusal)
    app.register_error_handler(HTTPException, _http_refusal)

    def workspace() -> OpenWorkspace:
        named = request.args.get("workspace")
        return workspaces.get(_path_in(named)) if named else workspaces.first

    for routes in (_reading(workspace), _reviewing(workspace), _changing(workspace)):
        app.register_blueprint(routes, url_prefix=f"/{guard.token}/api")

    @app.before_request
    def admit() -> ResponseReturnValue | None:
        guard.check_sender(request)
        if guard.redeem(request.args.get("ticket", "")):
            return redirect(guard.url)
        guard.check_token(request)
        return None

    @app.get("/")
    def page() -> str:
        return render_template("index.html")

    return app


def _reading(workspace: Callable[[], OpenWorkspace]) -> Blueprint:
    routes = Blueprint("reading", __name__)

    @routes.post("/status")
    def status() -> dict[str, Any]:
        return {**workspace().status(), "home": os.path.realpath(os.path.expanduser("~"))}

    @routes.post("/workspaces")
    def workspaces() -> dict[str, Any]:
        return {"workspaces": [each for each in known_workspaces.workspaces() if each["state"] != "missing"]}

    @routes.post("/paths")
    def paths() -> dict[str, list[str]]:
        return {"paths": workspace().recent_paths()}

    @routes.post(f"/<{_READS}:method>")
    def read(method: str) -> Any:
        return workspace().client.call(method, _params())

    @routes.post("/diff")
    def diff() -> dict[str, Any]:
        return with_hunks(workspace().client.call("diff", {**_params(), **_HUNKS}))

    @routes.post("/blame")
    def blame() -> dict[str, Any]:
        return with_tokens(workspace().client.call("blame", {**_params(), "limit": _BLAME_LINES}))

    @routes.post("/wait/<int:seen>")
    def wait(seen: int) -> dict[str, int]:
        # The wait is short so that the page also polls: writes send no event, nor does an unmounted
        # workspace.
        return {"seen": workspace().wait_for_event(seen, _POLL_SECONDS)}

    @routes.get("/text/<int:page>")
    def text(page: int) -> contents.TextPage:
        return contents.text_page(workspace().client, _source(), page)

    @routes.get("/image")
    def image() -> Response:
        return contents.image(workspace().client, _source())

    @routes.get("/download")
    def download() -> Response:
        return contents.download(workspace().client, _source())

    return routes


def _reviewing(workspace: Callable[[], OpenWorkspace]) -> Blueprint:
    routes = Blueprint("reviewing", __name__)

    @routes.post("/log")
    def log() -> dict[str, Any]:
        found = workspace().client.call("log", _params())
        return {**found, "reviewed_through": workspace().reviewed.newest_turn()}

    @routes.post("/show")
    def show() -> dict[str, Any]:
        return workspace().reviewed.annotated(workspace().client.call("show", _params()))

    @routes.post("/review")
    def review() -> dict[str, Any]:
        match _params():
            case {"ref": str(ref), "path": str(path), "reviewed": bool(is_reviewed)}:
                shown = workspace().client.call("show", {"ref": ref, "limit": 0, "only_copies": False})
                workspace().reviewed.mark(shown, path, is_reviewed)
                return {}
        raise CowfsError("bad_request", "a mark needs `ref`, `path` and `reviewed`", "reload the page")

    return routes


def _changing(workspace: Callable[[], OpenWorkspace]) -> Blueprint:
    routes = Blueprint("changing", __name__)

    @routes.before_request
    def keep_a_dead_mount() -> None:
        # Even a dry run would clear a dead mount, which is all that stops an agent's unrecorded writes.
        if request.endpoint != "changing.progress" and workspace().client.status()["state"] == "dead":
            raise CowfsError(
                "dead_mount",
                "the cowfs daemon has died, so the files cannot be reached",
                "run `cowfs mount` in the workspace, then try again",
            )

    @routes.post(f"/plan/<{_RESTORES}:method>")
    def preview(method: str) -> dict[str, Any]:
        only_plan = {"dry_run": True, "patch": True, **_HUNKS}
        return with_hunks(workspace().client.call(method, {**_params(), **only_plan}))

    @routes.post(f"/apply/<{_RESTORES}:method>/<plan>")
    def apply(method: str, plan: str) -> Any:
        return workspace().apply(method, _params(), plan)

    @routes.post("/progress/<plan>")
    def progress(plan: str) -> dict[str, int]:
        done, total = workspace().progress.get(plan, (0, 0))
        return {"done": done, "total": total}

    @routes.post("/purge")
    def purge() -> api.Purged:
        ids = _params().get("ids")
        # Require explicit ids, so that a purge can never erase entries that the person has not seen.
        if not ids or not isinstance(ids, list):
            raise CowfsError("bad_request", "a purge must list its entries in `ids`", "reload the page")
        return workspace().client.purge(ids)

    @routes.post("/discard")
    def discard() -> Any:
        return workspace().client.call("discard", _params())

    @routes.post("/commit")
    def commit() -> Committed:
        match params := _params():
            case {"ref": str(ref), "paths": list(paths), "message": str() | None as message}:
                dry_run = bool(params.get("dry_run"))
                return workspace().client.commit(ref, paths, message=message, dry_run=dry_run)
        raise CowfsError("bad_request", "a commit needs `ref`, `paths` and `message`", "reload the page")

    return routes


def _params() -> dict[str, Any]:
    params = request.get_json()
    if not isinstance(params, dict):
        raise CowfsError("bad_request", "the request's body must be a JSON object", "reload the page")
    return params


def _path_in(text: str) -> str:
    """Decodes a path that was sent as a JSON string, since percent-encoding cannot carry a name that is not
    UTF-8.
    """
    try:
        return str(json.loads(text))
    except ValueError:
        return text


def _source() -> contents.SavedFile:
    return contents.SavedFile.parse(request.args.get("source", ""))


def _refusal(error: CowfsError) -> ResponseReturnValue:
    status = _HTTP_STATUS.get(error.code, 400)
    if request.accept_mimetypes.best == "text/html":
        text = f"error: {error.message}\nhint: {error.hint}\n"
        return Response(text.encode(errors="backslashreplace"), status, mimetype="text/plain")
    return {"error": error.as_json()}, status


def _http_refusal(error: HTTPException) -> ResponseReturnValue:
    code = "internal" if error.code == 500 else "bad_request"
    hint = "reload the page; the terminal of `cowfs ui` may say more"
    return {"error": CowfsError(code, str(error.description), hint).as_json()}, error.code or 500
