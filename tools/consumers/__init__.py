"""`tidelog work`, `consumer` and `dead`."""
