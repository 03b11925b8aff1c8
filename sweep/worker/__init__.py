"""The code that runs inside a job: the supervisor, and the trial processes that it starts."""
