"""Parses `# sitegraph: ignore[rule, …]` comments."""

import contextlib
import io
import re
import tokenize

_SUPPRESSION_PATTERN = re.compile(r"#\s*sitegraph:\s*ignore(?:\s*\[(?P<rules>[^\]]*)\]|\s*(?:$|#))")


def is_suppressed(text: str, line: int, rule: str) -> bool:
    """Return whether a comment in `text` suppresses `rule` at `line`.

    A comment applies to every line of its statement, because formatters move it to the closing bracket.
    """
    matches = (
        [_SUPPRESSION_PATTERN.search(comment) for comment in _find_statement_comments(text, line)]
        if "sitegraph:" in text
        else []
    )
    return any(match and (match["rules"] is None or rule in re.findall(r"[\w-]+", match["rules"])) for match in matches)


def _find_statement_comments(text: str, line: int) -> list[str]:
    comments: list[str] = []
    has_code = False
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                comments += [token.string] if has_code else []
            elif token.type == tokenize.NEWLINE:
                if token.start[0] >= line:
                    break
                comments = []
                has_code = False
            elif token.string.strip():
                has_code = True
    return comments
