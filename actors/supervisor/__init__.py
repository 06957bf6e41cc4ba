"""The supervisor: it starts and watches the actors, and keeps their audit log."""
