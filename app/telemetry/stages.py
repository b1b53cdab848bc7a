"""The pipeline stages that metrics and traces report."""

STAGES = ("decode", "queue", "model")
# On the monotonic clock: the start of every stage in `STAGES`, then the end of the last one.
type StageTimes = tuple[float, float, float, float]
