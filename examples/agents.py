"""Agents ask and answer on a channel. A question that nobody answers in time is never run.

python examples/agents.py
"""

import asyncio

from tidelog.client import connect, connect_async, start_node


def add(question):
    connect().reply(question, sum(question.data))


async def main():
    async with connect_async() as bus:
        adder = asyncio.create_task(bus.work("agents", add, consumer="adder"))
        answers = await asyncio.gather(*(bus.request("agents", n) for n in ([1, 2], [10, 20, 30])))
        print([answer.data for answer in answers])
        adder.cancel()


with start_node():
    asyncio.run(main())
