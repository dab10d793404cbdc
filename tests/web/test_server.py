import json
import os
import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

from workspaces import eventually

from cowfs.web.contents import TEXT_PAGE_BYTES


def test_a_request_needs_the_token_the_host_and_the_origin(ws, serve):
    ws.mount()
    ws.turn("echo new > file")
    served = serve()
    home, script = f"/?token={served.token}", f"/{served.token}/static/app.js"
    for path in (home, script):
        assert served.request(path).status == 200
        assert served.request(path, Host=f"localhost:{served.port}").status == 200
        assert served.request(path, Host=f"example.test:{served.port}").status == 403
        assert served.request(path, Origin="http://example.test").status == 403
    for path in ("/", "/?token=", "/?token=%C3%A9", "/?ticket=", "/static/app.js", "/wrong/api/image"):
        refusal = served.request(path)
        assert refusal.status == 403
        assert served.token.encode() not in refusal.body

    apply = f"api/apply/undo/{served.call('plan/undo')['plan']}"
    assert served.request(f"/wrong/{apply}", "{}", Origin=served.origin).status == 403
    for origin in ({}, {"Origin": "null"}, {"Origin": f"http://127.0.0.1:{served.port + 1}"}):
        assert served.request(f"/{served.token}/{apply}", "{}", **origin).status == 403
    assert (ws / "file").exists()
    assert served.request(f"/{served.token}/{apply}", "{}", Origin=served.origin).status == 200
    assert not (ws / "file").exists()

    policy = served.request(home).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    listeners = re.findall(rf"(\w+):{served.port:04X} 0+:0000 0A", Path("/proc/net/tcp").read_text())
    assert listeners == ["0100007F"]


def test_bad_requests_change_nothing(ws, serve):
    ws.mount()
    ws.turn("echo first > first")
    ws.client.undo()
    ws.turn("echo second > second")
    served = serve()
    assert served.call("plan/undo", dry_run=False)["outcome"] == "planned"
    assert served.call("apply/undo/stale")["error"]["code"] == "plan_changed"
    assert served.call("show", ref="99")["error"]["code"] == "unknown_ref"
    for route in ("purge", "quarantine.purge", "undo", "unmount", "apply/undo"):
        assert served.call(route, ids=[])["error"]["code"] == "bad_request"
    for body in ("[]", "{", ""):
        assert served.request(f"/{served.token}/api/log", body, Origin=served.origin).status == 400
    assert served.file("download", path="second").status == 400
    assert (ws / "second").exists()
    assert ws.client.quarantine()["total"] == 1


def test_saved_files_come_back_exactly_and_never_as_documents(ws, serve):
    ws.mount()
    text, name = "€" * TEXT_PAGE_BYTES, os.fsdecode(b'caf\xe9\r\n".svg')
    with ws.client.turn():
        (ws / name).write_text(text)
    served = serve()
    source = {"ref": "1", "path": name, "after": True}
    pages = [json.loads(served.file(f"text/{page}", **source).body) for page in range(3)]
    assert pages[0]["pages"] == 3
    assert "".join(page["text"] for page in pages) == text
    download = served.file("download", **source)
    assert download.body == text.encode()
    assert download.headers["Content-Type"] == "application/octet-stream"
    assert download.headers["Content-Disposition"].startswith("attachment")
    assert served.file("image", **source).status == 400


def test_it_outlives_the_mount_and_the_directory_that_it_started_in(ws, serve):
    ws.mount("--store", ws.out / "store")
    ws.turn("mkdir made; echo new > made/file")
    served = serve(ws / "made")
    served.call("wait/-1")
    ws.unmount()
    assert served.call("status")["state"] == "unmounted"
    assert served.call(f"apply/undo/{served.call('plan/undo')['plan']}")["outcome"] == "done"
    assert not (ws / "made").exists()
    ws.mount("--store", ws.out / "store")
    assert served.call("status")["state"] == "mounted"
    eventually(lambda: ws.client.checkpoint() and served.call("wait/0")["seen"])


def test_the_browser_is_given_an_address_that_works_once(ws, serve):
    ws.mount()
    opener, opened = ws.out / "browser", ws.out / "opened"
    opener.write_text(f'#!/bin/sh\necho "$1" > {opened}\n')
    opener.chmod(0o755)
    served = serve(flags=[], env={**os.environ, "BROWSER": str(opener)})
    address = eventually(lambda: opened.exists() and opened.read_text().strip())
    assert served.token not in address
    assert served.request(f"/?{urlsplit(address).query}").headers["Location"] == served.url
    assert served.request(f"/?{urlsplit(address).query}").status == 403


def test_it_says_why_it_cannot_start(ws):
    assert ws.json("ui", "--no-open", status=1)["error"]["code"] == "no_workspace"
    ws.mount()
    assert "65535" in ws.cowfs("ui", "--port", "70000", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refusal = ws.cowfs("ui", "--no-open", "--port", taken.getsockname()[1], status=1)
    assert "already in use" in refusal.stderr
