"""Load tests with Locust. They need no torch, and only `users` and the transports import gevent."""
