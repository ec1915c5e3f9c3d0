# From an operation's arguments to its `Work`. All checking is here, before anything is posted.

# Checking a plain buffer takes about a microsecond, so a long list of them takes several turns.
cdef enum:
    BUFFERS_PER_TURN = 512


cdef inline Work new_work(QueuePair qp, int opcode, imm):
    qp.reactor.check()
    if qp.error is not None or qp.is_closing:
        raise qp.refusal()
    if opcode != RECEIVE and not (qp.is_connected or qp.control.was_connected_by_owner()):
        raise RdmaError("the QP is not connected. Call `await qp.connect(address)` first.")
    cdef Work work = Work.__new__(Work)
    work.reactor = qp.reactor
    work.qp = qp
    work.opcode = opcode
    if imm is not None:
        work.imm = in_range(imm, LARGEST_32, "imm")
        work.has_imm = True
        if not (qp.has_send_immediates if opcode == abi.IBV_WR_SEND else qp.has_write_immediates):
            raise UnsupportedError(
                f"on this device {OPERATION_NAMES[opcode]} takes no imm=. "
                "Put the number in a message instead; see device.capabilities."
            )
    return work


cdef inline bint needs_own_pin(Work work, Memory memory) noexcept:
    """iWARP reads only into memory that has REMOTE_WRITE."""
    return work.opcode == abi.IBV_WR_RDMA_READ and not memory.can_be_read_into


cdef inline Piece* add_slice(Work work, RegionSlice part) except NULL:
    cdef Memory memory = part.memory()
    memory.check_open()
    if memory.domain is not work.qp.domain:
        raise ValueError(
            "the region belongs to another Device. Register it on qp.device, "
            "or give one device= to all the connections that use it"
        )
    if work.writes_locally() and not memory.writable:
        raise ValueError("the region is read-only, so nothing can be received or read into it")
    cdef Piece* piece = work.add_piece(part.addr, part.length)
    piece.lkey = memory.lkey
    if memory.source is None:
        piece.opaque = True
        if memory._gpu is not None:
            mark_for_gpu(work)
    work.is_zero_copy = work.exposes_memory = True
    work.hold_region(memory)
    if needs_own_pin(work, memory) and part.length:
        piece.span = work.cover(memory, memory, part.addr, part.length)
    return piece


cdef Piece* add_buffer(Work work, buffer, bint may_stage) except NULL:
    cdef Piece* piece
    cdef bint is_frozen = type(buffer) is bytes
    cdef bint incoming = work.writes_locally()
    if is_frozen and not incoming:
        piece = work.add_piece(<size_t>PyBytes_AS_STRING(buffer), PyBytes_GET_SIZE(buffer))
    else:
        view = view_in_host(buffer, True)
        if view is None:
            return add_gpu_tensor(work, buffer)
        buffer = view
        if not incoming and work.nbytes + buffer.nbytes > work.most_bytes:
            return work.add_piece(0, buffer.nbytes)  # the caller refuses it, so spare the copy
        buffer = flattened(buffer, not incoming)
        if incoming and buffer.readonly:
            raise ValueError("the buffer is read-only, so nothing can be received or read into it")
        is_frozen = type(buffer.obj) is bytes
        piece = work.add_piece(address_of(buffer), len(buffer))
    if may_stage and not incoming and piece.length <= work.qp.sends.copy_limit:
        piece.staged = True
        work.hold_buffer(buffer)
    elif piece.length:
        work.is_zero_copy = True
        work.exposes_memory |= not is_frozen
        piece.span = work.add_span(piece.addr, piece.length, buffer)
    return piece


cdef inline add_local(Work work, local, bint may_stage=True):
    """A buffer, a region slice, or a list of them that counts as one stretch."""
    if isinstance(local, RegionSlice):
        add_slice(work, <RegionSlice>local)
    elif isinstance(local, (list, tuple)):
        add_list(work, local, may_stage)
    else:
        add_buffer(work, local, may_stage)


cdef add_list(Work work, parts, bint may_stage):
    cdef Py_ssize_t first = work.count
    for part in parts or (bytearray(),):
        if isinstance(part, RegionSlice):
            add_slice(work, <RegionSlice>part).joined = True
        else:
            add_buffer(work, part, may_stage).joined = True
    work.pieces[first].joined = False


cdef inline RemoteRegion use_remote(Work work, remote):
    if type(remote) is not RemoteRegion:
        raise TypeError(f"the remote side must be a RemoteRegion, not {type(remote).__name__}")
    if (<RemoteRegion>remote).lease.serial:
        use_lease(work, (<RemoteRegion>remote).lease)
    return <RemoteRegion>remote


cdef inline add_transfer(Work work, local, remote):
    cdef RemoteRegion target = use_remote(work, remote)
    cdef Py_ssize_t first = work.count
    cdef uint64_t offset = 0
    cdef Py_ssize_t i
    work.most_bytes = work.nbytes + target.length
    add_local(work, local)
    for i in range(first, work.count):
        work.pieces[i].remote_addr = target.addr + offset
        work.pieces[i].rkey = target.rkey
        offset += work.pieces[i].length
    if offset != target.length:
        raise ValueError(
            f"the local side has {offset} bytes and the remote side {target.length}. "
            "Slice one to the length of the other"
        )
    if skips_empty_pieces(work):
        drop_empty_pieces(work, first)


cdef inline bint skips_empty_pieces(Work work) noexcept:
    """While it is sending, siw answers an empty read with its last data, which fails the QP."""
    return work.opcode == abi.IBV_WR_RDMA_READ and work.qp.is_iwarp


cdef drop_empty_pieces(Work work, Py_ssize_t first):
    cdef Py_ssize_t kept = first, i
    for i in range(first, work.count):
        if work.pieces[i].length:
            work.pieces[kept] = work.pieces[i]
            work.pieces[kept].joined = kept != first
            kept += 1
    work.count = kept


cdef Work plan_send(QueuePair qp, data, imm, bint may_stage=True):
    cdef Work work = new_work(qp, abi.IBV_WR_SEND, imm)
    work.most_bytes = qp.sends.max_message
    add_local(work, data, may_stage)
    if work.nbytes > qp.sends.max_message:
        raise ValueError(
            f"a send of {work.nbytes} bytes is past the port's limit of {qp.sends.max_message}. "
            "Use write(), or aiordma.messages, which carry any size"
        )
    if work.count <= qp.sends.sges:
        return work
    if any([work.pieces[i].opaque for i in range(work.count)]):
        raise ValueError(
            f"a send with memory on a GPU, or registered by address, has at most {qp.sends.sges} "
            f"parts, not {work.count}. Use write(), which takes any number"
        )
    # A message is one request, so parts beyond the NIC's gather limit are gathered here.
    return plan_send(qp, b"".join([
        part.view if isinstance(part, RegionSlice) else byte_view(part, True) for part in data
    ]), imm, may_stage)


cdef Work plan_receive(QueuePair qp, local):
    cdef Work work = new_work(qp, RECEIVE, None)
    add_local(work, local)
    if work.count > qp.receives.sges:
        raise ValueError(f"a receive has at most {qp.receives.sges} parts, not {work.count}")
    # No message is longer, and a scatter entry counts in 32 bits.
    cdef uint64_t room = qp.sends.max_message
    for i in range(work.count):
        work.pieces[i].length = min(work.pieces[i].length, room)
        room -= work.pieces[i].length
    return work


cdef inline Work plan_transfer(QueuePair qp, int opcode, local, remote, imm):
    cdef Work work = new_work(qp, opcode, imm)
    add_transfer(work, local, remote)
    return work


cdef Work plan_closing_read(QueuePair qp):
    """An empty read, which needs no key of the peer's."""
    cdef Work work = new_work(qp, abi.IBV_WR_RDMA_READ, None)
    work.add_piece(0, 0)
    return work


async def transfer_many(QueuePair qp, int opcode, pairs):
    if type(pairs) is Strided:
        await transfer_strided(qp, opcode, <Strided>pairs)
        return
    cdef Work work = new_work(qp, opcode, None)
    cdef Py_ssize_t buffers = 0
    if type(pairs) is Pages:
        add_pages(work, <Pages>pairs)
        await work
        return
    pairs = list(pairs)  # first, as an iterator could close the regions that we have checked
    work.reserve(len(pairs))
    try:
        for local, remote in <list>pairs:
            add_transfer(work, local, remote)
            buffers += not isinstance(local, RegionSlice)
            if buffers == BUFFERS_PER_TURN:
                buffers = 0
                work.wait_in_line()
                await new_checkpoint(qp.reactor)
                if work.is_done:  # the QP has failed, or a lease has ended
                    break
    except BaseException:
        if work.is_claimed:
            work.interrupted()
        raise
    await work


cdef add_pages(Work work, Pages pages):
    cdef Py_ssize_t i
    use_remote(work, pages.remote)
    if not pages.count or (not pages.nbytes and skips_empty_pieces(work)):
        return
    work.reserve(pages.count)
    offsets = pages.local_offsets.base
    cdef RegionSlice touched = pages.local
    if needs_own_pin(work, pages.local.memory()):  # open no more of the region than needed
        touched = pages.local[min(offsets):max(offsets) + pages.nbytes]
    cdef Piece page = add_slice(work, touched)[0]
    page.length = pages.nbytes
    page.rkey = pages.remote.rkey
    for i in range(pages.count):
        page.addr = pages.local.addr + pages.local_offsets[i]
        page.remote_addr = pages.remote.addr + pages.remote_offsets[i]
        work.pieces[i] = page
    work.count = pages.count
    work.nbytes = pages.count * pages.nbytes


cdef uint64_t operand_of(value, str name) except? 0:
    value = operator.index(value)
    if not -0x8000_0000_0000_0000 <= value <= LARGEST_64:
        raise ValueError(f"{name} must fit in 64 bits, not {value}")
    return value & LARGEST_64


cdef Work plan_atomic(QueuePair qp, int opcode, remote, uint64_t operand, uint64_t swap):
    cdef Work work = new_work(qp, opcode, None)
    cdef RemoteRegion target = use_remote(work, remote)
    if target.length != 8 or target.addr % 8:
        raise ValueError(f"an atomic needs 8 bytes at an address that 8 divides, not {target}")
    if not qp.has_atomics:
        raise UnsupportedError(
            "this device has no atomics. Send the peer a request instead; see device.capabilities."
        )
    work.operand, work.swap = operand, swap
    cdef Piece* piece = work.add_piece(<size_t>&work.old_value, 8)
    piece.staged = piece.opaque = True
    piece.remote_addr, piece.rkey = target.addr, target.rkey
    return work
