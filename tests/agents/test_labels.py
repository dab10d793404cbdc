import json

PROMPT, COMMAND = "deploy with password=hunter2", "API_KEY=hunter2 touch a"


def test_a_credential_in_a_label_is_shown_only_on_request(ws):
    ws.mount()
    events, call = ws.client.events(), ws.client.call
    results = [call("begin", {"label": PROMPT}), call("step", {"label": COMMAND})]
    ws.sh("touch a")
    results += [ws.client.status(), next(events), next(events)]
    ws.client.end()
    results += [ws.client.log(steps=True), ws.client.show(1), ws.client.undo(dry_run=True)]
    results += [call("tool", {"name": name}) for name in ("log", "show")]
    results += [call("command", {"line": "list all"})]
    for result in results:
        assert "***" in json.dumps(result)
        assert "hunter2" not in json.dumps(result)
    ws.unmount()
    (hidden,), (shown,) = (ws.client.log(steps=True, secrets=wanted)["turns"] for wanted in (False, True))
    assert (hidden["label"], hidden["masked"]) == ("deploy with password=***", True)
    assert (hidden["steps"][0]["label"], hidden["steps"][0]["masked"]) == ("API_KEY=*** touch a", True)
    assert (shown["label"], shown["steps"][0]["label"], "masked" in shown) == (PROMPT, COMMAND, False)
    assert ws.client.show(1, secrets=True)["label"] == PROMPT
