"""The one exception that crosses the socket and reaches a person."""

_EXIT_CODES = {"usage": 2, "busy": 3, "conflict": 3, "plan_changed": 3}


class CowfsError(Exception):
    """An expected failure: a stable `code`, the thing and its cause, and what to do next."""

    def __init__(self, code: str, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES.get(self.code, 1)

    def as_json(self) -> dict[str, str]:
        return {"code": self.code, "message": self.message, "hint": self.hint}
