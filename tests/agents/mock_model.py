"""A scripted model on loopback that speaks chat completions, Responses and Gemini.

with MockModel() as model:
    model.script(ToolCall("bash", {"command": "rm a"}), "Done.")
    ...  # run a harness against model.url
    assert "stale" in model.requests[-1].text
"""

import itertools
import json
import threading
from collections import deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class ToolCall:
    name: str
    arguments: dict
    namespace: str | None = None  # Responses only: "mcp__cowfs"


@dataclass
class Request:
    path: str
    body: dict

    @property
    def text(self):
        """Every string in the conversation, unescaped, a line apart. Tool definitions are left out."""
        return "\n".join(_strings({key: value for key, value in self.body.items() if key != "tools"}))


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _chat_frames(text, calls, ids):
    delta = {"role": "assistant", "content": text}
    if calls:
        delta["tool_calls"] = [
            {
                "index": index,
                "id": f"call_{next(ids)}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for index, call in enumerate(calls)
        ]
    chunk = {"id": f"chat_{next(ids)}", "object": "chat.completion.chunk", "created": 0, "model": "mock"}
    yield {**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {
        **chunk,
        "choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }
    yield "[DONE]"


def _responses_frames(text, calls, ids):
    response = {"id": f"resp_{next(ids)}"}
    items = [
        {
            "type": "function_call",
            "call_id": f"call_{next(ids)}",
            "name": call.name,
            "arguments": json.dumps(call.arguments),
            **({"namespace": call.namespace} if call.namespace else {}),
        }
        for call in calls
    ]
    content = [{"type": "output_text", "text": text}]
    yield {"type": "response.created", "response": response}
    for item in items or [
        {"type": "message", "id": f"msg_{next(ids)}", "role": "assistant", "content": content}
    ]:
        yield {"type": "response.output_item.done", "item": item}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    yield {"type": "response.completed", "response": {**response, "usage": usage}}


def _gemini_frames(text, calls, ids):
    parts = [{"functionCall": {"name": call.name, "args": call.arguments}} for call in calls]
    content = {"role": "model", "parts": parts or [{"text": text}]}
    yield {"candidates": [{"content": content, "finishReason": "STOP"}]}


_PROTOCOLS = {
    "/chat/completions": _chat_frames,
    "/responses": _responses_frames,
    ":streamGenerateContent": _gemini_frames,
}


class MockModel:
    """Each request that offers tools takes the next reply of the script, and is logged in `requests`.

    A reply is a text, a `ToolCall`, a list of parallel calls, an HTTP status to fail with, or a function
    from the `Request` to one of these. Requests without tools, such as for a title, go to `side_requests`.
    """

    def __init__(self):
        self.requests, self.side_requests = [], []
        self.replies = deque()
        self._ids = itertools.count(1)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def script(self, *replies):
        self.replies.extend(replies)

    def answer(self, request):
        """The frames of the reply, or an HTTP status."""
        frames = next((frames for part, frames in _PROTOCOLS.items() if part in request.path), None)
        if frames is None or not request.body.get("tools"):
            self.side_requests.append(request)
            return frames("A title", [], self._ids) if frames else 404
        self.requests.append(request)
        reply = self.replies.popleft() if self.replies else "The script has ended."
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, int):
            return reply
        if isinstance(reply, str):
            return frames(reply, [], self._ids)
        return frames(None, reply if isinstance(reply, list) else [reply], self._ids)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "json" not in self.headers.get("Content-Type", ""):
            return self.send_error(404)
        frames = self.server.model.answer(Request(self.path, json.loads(body)))
        if isinstance(frames, int):
            return self.send_error(frames)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for frame in frames:
            if isinstance(frame, dict) and "type" in frame:
                self.wfile.write(f"event: {frame['type']}\n".encode())
            self.wfile.write(f"data: {frame if isinstance(frame, str) else json.dumps(frame)}\n\n".encode())

    def log_message(self, *_):
        pass
