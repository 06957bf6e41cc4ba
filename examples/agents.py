"""Agents ask and answer on a channel. A question that nobody takes up in time is never run.

python examples/agents.py
"""

from threading import Thread

from tidelog.client import connect, start_node


def add(question):
    bus.reply(question, sum(question.data))


with start_node(), connect() as bus:
    Thread(target=lambda: bus.work("agents", add, consumer="adder")).start()
    print([bus.request("agents", numbers).data for numbers in ([1, 2], [10, 20, 30])])
