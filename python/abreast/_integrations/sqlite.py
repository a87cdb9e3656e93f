"""SQLite: the lead runs every statement, and all workers get its rows.

The others are connected too, for what they read by themselves, as a loader's process does.
"""

import re
import sqlite3
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from abreast._compat import patched
from abreast._effects.actor import callers, ledger, paths
from abreast._runtime.place import place

# Only these may be meant to differ by worker. Others may do so by chance, as generated text does.
_ON_ROWS = re.compile(r"\s*(insert|replace|update|delete|select|with)", re.IGNORECASE)
_READS = re.compile(
    r"\s*(select|with(?!.*\b(insert|replace|update|delete)\b)|pragma(?!.*=))",
    re.IGNORECASE | re.DOTALL,
)


def adapt() -> None:
    patched.SQLITE.around(_connect)


def _connect(plain: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    name = str(database)
    is_private = not name or ":memory:" in name or "mode=memory" in name or "mode=ro" in name
    if is_private or len(args) > 4 or callers.is_left_alone(paths.absolute(database)):
        return plain(database, *args, **kwargs)
    if (site := ledger.here()) is None:
        return plain(database, *args, **kwargs)
    kwargs["factory"] = _mixed(_Connection, kwargs.get("factory", sqlite3.Connection))
    ledger.act(site, name, lambda: plain(database, *args, **kwargs).close())
    connection = plain(database, *args, **kwargs)
    connection.name = name
    return connection


@cache
def _mixed(ours: type, kind: type) -> type:
    return ours if issubclass(ours, kind) else type(kind.__name__, (kind, ours), {})


class _Connection(sqlite3.Connection):
    name = ""
    _leads: tuple[bool, int] | None = None

    def on_the_lead(self, statement: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        # A worker that has begun a transaction of its own must also end it.
        is_apart = place().rank > 0 and super().in_transaction
        if is_apart or (site := ledger.here()) is None:
            self._leads = None
            return call()
        plain: Any = super()
        done = ledger.meet(
            hash((site, self.name)),
            repr(statement) if place().is_known and _ON_ROWS.match(statement[0]) else 0,
            lambda: (call(), (plain.in_transaction, plain.total_changes)),
            actor=0,
        )
        result, self._leads = (call(), None) if done is None else done.result()
        return result

    def answer(self, query: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        """Workers may ask in different orders, as SQLAlchemy does, and each needs its own answer.

        Only the lead sees what it has not committed, so it runs the others' queries too.
        """
        site = ledger.here()
        if site is None or place().is_known or ledger.all_come(hash(repr(query))):
            return self.on_the_lead(query, partial(run, *query))
        answers = []
        for rank in range(place().workers):
            asked = ledger.meet(site, rank, lambda: query, actor=rank)
            each = asked.result() if asked else query
            answers.append(ledger.meet(site, ("for", rank), partial(run, *each), actor=0))
        own = answers[place().rank]
        return own.result() if own else run(*query)

    @property
    def in_transaction(self) -> bool:
        return super().in_transaction or bool(self._leads and self._leads[0])

    @property
    def total_changes(self) -> int:
        return self._leads[1] if self._leads else super().total_changes

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        return super().cursor(_mixed(_Cursor, factory))

    def execute(self, sql: str, values: Any = (), /) -> Any:
        return self.cursor().execute(sql, values)

    def executemany(self, sql: str, values: Any, /) -> Any:
        return self.cursor().executemany(sql, values)

    def executescript(self, sql: str, /) -> Any:
        return self.cursor().executescript(sql)

    def _end(self, how: Callable[[], Any]) -> Any:
        """A pool rolls back idle connections whenever the garbage is collected."""
        return self.on_the_lead(("end",), how) if self.in_transaction else how()

    def commit(self) -> None:
        self._end(super().commit)

    def rollback(self) -> None:
        self._end(super().rollback)

    def __exit__(self, *error: Any) -> Any:
        return self._end(partial(super().__exit__, *error))


class _Cursor(sqlite3.Cursor):
    """It has all of a statement's rows at once."""

    connection: _Connection
    rowcount, lastrowid = -1, None

    def __init__(self, connection: _Connection) -> None:
        super().__init__(connection)
        self._rows: deque[Any] = deque()

    def _run(self, name: str, *args: Any) -> "_Cursor":
        def run(*args: Any) -> tuple[Any, ...]:
            plain = getattr(sqlite3.Cursor(self.connection), name)(*args)
            return plain.description, plain.rowcount, plain.lastrowid, plain.fetchall()

        if name == "execute" and _READS.match(args[0]):
            answer = self.connection.answer(args, run)
        else:
            answer = self.connection.on_the_lead(args, partial(run, *args))
        columns, self.rowcount, self.lastrowid, rows = answer
        self._rows = deque(rows)
        # `sqlite3.Row` reads the names from a cursor's own description.
        names = ('null as "{}"'.format(column[0].replace('"', '""')) for column in columns or ())
        super().execute(f"select {', '.join(names)} where 0" if columns else "")
        return self

    def execute(self, sql: str, values: Any = (), /) -> "_Cursor":
        return self._run("execute", sql, values)

    def executemany(self, sql: str, values: Iterable[Any], /) -> "_Cursor":
        return self._run("executemany", sql, list(values))

    def executescript(self, sql: str, /) -> "_Cursor":
        return self._run("executescript", sql)

    def __next__(self) -> Any:
        if not self._rows:
            raise StopIteration
        row = self._rows.popleft()
        return self.row_factory(self, row) if self.row_factory else row

    def fetchone(self) -> Any:
        return next(self, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        count = min(self.arraysize if size is None else size, len(self._rows))
        return [next(self) for _ in range(count)]

    def fetchall(self) -> list[Any]:
        return list(self)
