"""The broker: it decides what is committed, and answers every client."""
