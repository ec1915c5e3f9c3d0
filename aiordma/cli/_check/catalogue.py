"""Every check, in the order of a run. `connect` comes first, and finds the devices."""

from . import connecting, endings, layers, optional, rules, transfers
from .trial import Check, unless

CHECKS = (
    Check("connect", connecting.connect),
    Check("private-data", connecting.private_data),
    Check("connect-by-hand", connecting.by_hand, connecting.why_not_by_hand),
    Check("send", transfers.send),
    Check("post-recv", transfers.post_recv),
    Check("write", transfers.write),
    Check("read", transfers.read),
    Check("scatter-gather", transfers.scatter_gather),
    Check("large", transfers.large),
    Check("batches", transfers.batches),
    Check("read-then-send", transfers.read_then_send),
    Check("protection", transfers.protection),
    Check("send-immediate", optional.send_immediate, unless("send_immediates")),
    Check("write-immediate", optional.write_immediate, unless("write_immediates")),
    Check("atomics", optional.atomics, unless("atomics")),
    Check("receiver-not-ready", optional.receiver_not_ready, unless("rnr_retries")),
    Check("unsupported", optional.unsupported, optional.why_nothing_is_unsupported),
    Check("cancel-recv", endings.cancel_recv),
    Check("cancel-transfer", endings.cancel_transfer),
    Check("cancel-connect", endings.cancel_connect),
    Check("close", endings.close),
    Check("abort", endings.abort),
    Check("wake-ups", rules.wake_ups),
    Check("shared-cq", rules.shared_cq),
    Check("shared-receives", rules.shared_receives, unless("shared_receive_queues")),
    Check("slot-reuse", rules.slot_reuse),
    Check("teardown", rules.teardown),
    Check("messages", layers.messages),
    Check("rpc", layers.rpc),
    Check("speed", layers.speed),
)
