"""What runs inside a worker: the buffer, the heartbeat and the measuring of a job."""
