"""Carries a function under `functools.lru_cache`, with the results that it remembers."""

from __future__ import annotations

import functools
import gc
from typing import Any, Iterator

from .by_value import Reduced


def _is_typed(cached: Any) -> bool:
    return hasattr(cached, "cache_parameters") and bool(cached.cache_parameters()["typed"])


def reduce(cached: Any) -> Reduced:
    members = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.cache_info().maxsize, _is_typed(cached)), members, None, None, _fill


def _cached(size: int | None, typed: bool) -> Any:
    # A cache takes results only from its function. A partial can be pointed at another, and adds no frame.
    return functools.lru_cache(size, typed)(functools.partial(int))


def _point(cached: Any, function: Any) -> None:
    partial: Any = [each for each in gc.get_referents(cached) if type(each) is functools.partial][-1]
    partial.__setstate__((function, (), None, None))


def _fill(cached: Any, members: dict[str, Any]) -> None:
    vars(cached).update(members)
    _point(cached, cached.__wrapped__)


def entries(cached: Any) -> Iterator[tuple[Any, dict[str, Any], Any]]:
    """The arguments, keywords and result of each call, oldest first. Only the garbage collector is shown them."""
    held = gc.get_referents(cached)
    table = [each for each in held if type(each) is dict and each is not vars(cached)][-1]
    before_keywords = [each for each in held if type(each) is object][-1]
    pairs = list(table.items())
    if pairs and cached.cache_info().maxsize is not None:  # The table holds links; their contents come first.
        flat = [each for each in held if each is not type(cached) and each is not type(pairs[0][1])]
        pairs = list(zip(flat[::2], flat[1::2]))[: len(pairs)]
    for key, result in pairs:
        key = key if type(key) is tuple else (key,)
        mark = next((index for index, each in enumerate(key) if each is before_keywords), None)
        # A typed key ends with the type of each argument.
        if mark is None:
            yield key[: len(key) // 2] if _is_typed(cached) else key, {}, result
        else:
            count = (len(key) - 2 * mark - 1) // 3 if _is_typed(cached) else len(key)
            named = key[mark + 1 :][: 2 * count]
            yield key[:mark], dict(zip(named[::2], named[1::2])), result


def remember(cached: Any, calls: list[tuple[Any, dict[str, Any], Any]]) -> None:
    for arguments, keywords, result in calls:
        _point(cached, functools.partial(_first, result))
        cached(*arguments, **keywords)
    _point(cached, cached.__wrapped__)


def _first(result: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return result
