"""The frames of the rails protocol. docs/protocol.md specifies them."""

import struct

SERVICE = "rails"
VERSION = 1

# A client's note, after the greeting: the version, the link's token, and the rail's number.
NOTE = struct.Struct("!B16sQ")
NO_TOKEN = bytes(16)  # asks for a new link
MAX_RAILS = 64  # a rail's number, modulo this, is its slot. It rejoins with a higher number

# A frame is one message on one rail, and begins with its kind.
TOKEN = 1
RAIL = 2
FLUSH = 3
FLUSHED = 4
ITEM = 5
ACK = 6

TOKEN_FRAME = struct.Struct("!B16s")
RAIL_FRAME = struct.Struct("!BQQ")  # the id of the rail's device, and the largest message
ITEM_HEADER = struct.Struct("!BBQB")  # the stream, the item's place in it, and its kind
ACK_FRAME = struct.Struct("!BBQQ")  # the stream, and how many items were received, and taken

# The two streams, and the kinds of their items. CONTROL also has the leases' RECALL and RETURNED.
MESSAGES = 0
PART = 1
LAST = 2
CONTROL = 1
DOWN = 3
CLOSE = 4
READY = 5

DOWN_BODY = struct.Struct("!Q")  # the rail's number; its cause follows
LEASE = struct.Struct("!xQIQ")  # in a description: the lender, the slot and the serial
CAUSE_BYTES = 400
WINDOW = 128  # items of a stream that may be sent and not taken
BODY_BYTES = 32 << 10
FRAME_BYTES = ITEM_HEADER.size + BODY_BYTES
