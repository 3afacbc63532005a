"""Carries a function under `functools.lru_cache`, with the results that it remembers."""

from __future__ import annotations

import functools
import gc
from typing import Any, Iterator

from .by_value import Reduced


def _table(cached: Any) -> dict[Any, Any]:
    """Only the garbage collector is shown it."""
    return [each for each in gc.get_referents(cached) if type(each) is dict and each is not vars(cached)][-1]


_probe = functools.lru_cache(None)(lambda keyword: None)
_probe(keyword=None)
BEFORE_KEYWORDS = next(iter(_table(_probe)))[0]


def _call(key: Any, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and keywords in a key. A typed one ends with the type of each."""
    key = key if type(key) is tuple else (key,)
    mark = next((index for index, each in enumerate(key) if each is BEFORE_KEYWORDS), None)
    if mark is None:
        return key[: len(key) // 2] if typed else key, {}
    named = key[mark + 1 :]
    named = named[: (len(named) - mark) // 3 * 2] if typed else named
    return key[:mark], dict(zip(named[::2], named[1::2]))


def _is_typed(cached: Any) -> bool:
    if hasattr(cached, "cache_parameters"):
        return bool(cached.cache_parameters()["typed"])
    keys = [key for key in _table(cached) if key != ()]  # All that Python 3.8 tells.
    return bool(keys) and all(map(_ends_with_types, keys))


def _ends_with_types(key: Any) -> bool:
    arguments, keywords = _call(key, True)
    kinds = [type(each) for each in (*arguments, *keywords.values())]
    return bool(kinds) and all(kind is each for kind, each in zip(kinds, key[-len(kinds) :]))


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
    """The arguments, keywords and result of each call, oldest first."""
    pairs, typed = list(_table(cached).items()), _is_typed(cached)
    if pairs and cached.cache_info().maxsize is not None:  # The table holds links; their contents come first.
        flat = [each for each in gc.get_referents(cached) if each is not type(cached) and each is not type(pairs[0][1])]
        pairs = list(zip(flat[::2], flat[1::2]))[: len(pairs)]
    return ((*_call(key, typed), result) for key, result in pairs)


def remember(cached: Any, calls: list[tuple[Any, dict[str, Any], Any]]) -> None:
    for arguments, keywords, result in calls:
        _point(cached, functools.partial(_first, result))
        cached(*arguments, **keywords)
    _point(cached, cached.__wrapped__)


def _first(result: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return result
