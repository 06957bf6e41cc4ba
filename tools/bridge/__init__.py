"""`tidelog bridge`: one core that moves events each way, and an adapter for each other system.

`system.py` says what an adapter provides. `mqtt.py` and `nats.py` are the two that exist.
"""
