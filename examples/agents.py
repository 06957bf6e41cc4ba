"""Agents ask and answer on a channel. The subject ties an answer to its question.

python examples/agents.py
"""

import asyncio

from tidelog.client import connect_async, start_node


async def adder(bus):
    async with bus.subscribe("agents", type="question", consumer="adder") as questions:
        async for question in questions:
            # With an id of its own, an answer that is repeated after a crash is stored once.
            answer = {"id": f"answer-{question.id}", "subject": question.id, "type": "answer"}
            await bus.publish("agents", sum(question.data), **answer)
            await questions.commit()


async def ask(bus, numbers):
    asked = await bus.publish("agents", numbers, type="question")
    async with bus.subscribe("agents", subject=asked.id, after=asked.cursor) as answers:
        return (await anext(answers)).data


async def main():
    async with connect_async() as bus:
        agent = asyncio.create_task(adder(bus))
        print(await asyncio.gather(ask(bus, [1, 2]), ask(bus, [10, 20, 30])))
        agent.cancel()


with start_node():
    asyncio.run(main())
