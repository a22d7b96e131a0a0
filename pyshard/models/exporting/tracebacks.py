"""Keeps an error from holding a compiled model alive.

A traceback holds the variables of every function that it passed through. OpenVINO's and ONNX
Runtime's models own threads, so a forked worker that collects one hangs or aborts.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def dropping_variables() -> Iterator[None]:
    """An error keeps its lines, and loses the variables of the functions that the block called."""
    # One that the caller is handling joins the chain, and is not ours to change.
    seen = {id(sys.exc_info()[1])}
    try:
        yield
    except BaseException as error:
        chain: list[BaseException | None] = [error]
        while chain:
            link = chain.pop()
            if link is not None and id(link) not in seen:
                seen.add(id(link))
                traceback.clear_frames(link.__traceback__)
                chain += [link.__cause__, link.__context__]
                if isinstance(members := getattr(link, "exceptions", None), tuple):  # A group's.
                    chain += members
        raise
