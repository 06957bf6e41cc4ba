"""Accounts as events, and a projection into SQLite that resumes after a crash.

python examples/event_sourcing.py alice 30
"""

import sqlite3
import sys

from tidelog.client import ConflictError, connect, start_node


def move(bus, account, amount):
    while True:
        history = list(bus.read("accounts", subject=account))
        if sum(event.data for event in history) + amount < 0:
            sys.exit(f"{account} cannot afford that")
        try:
            last = history[-1].cursor if history else "0"
            return bus.publish("accounts", amount, subject=account, expect=last)
        except ConflictError:
            continue  # Someone else moved money first, so decide again.


def project(bus, db):
    db.execute("CREATE TABLE IF NOT EXISTS balances (account PRIMARY KEY, total, cursor)")
    (cursor,) = db.execute("SELECT max(cursor) FROM balances").fetchone()
    for event in bus.read("accounts", after=cursor or "0"):
        with db:  # The cursor commits with the row, so no crash applies an event twice.
            db.execute(
                "INSERT INTO balances VALUES (?, ?, ?) ON CONFLICT DO UPDATE "
                "SET total = total + excluded.total, cursor = excluded.cursor",
                (event.subject, event.data, event.cursor),
            )


with start_node(), connect() as bus:
    move(bus, sys.argv[1], int(sys.argv[2]))
    db = sqlite3.connect("balances.db")
    project(bus, db)
    print(dict(db.execute("SELECT account, total FROM balances")))
