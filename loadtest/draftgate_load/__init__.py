"""Load tests with Locust. They need no torch, and only `users` and `grpc_transport` import gevent."""
