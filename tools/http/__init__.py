"""`tidelog http`: events, health, metrics and a console over HTTP. It is an ordinary client."""
