"""`tidelog publish`: one event from what was typed, and the wait for copies of a file's."""
