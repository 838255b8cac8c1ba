"""Forms a batch from the front of one lane: cuts large work, and adds work that fits beside it."""

from opserve.runtime.batching.lanes import Batch, J, Lane, Work

_LENGTH_CANDIDATES = 1024
_LEAST_ALLOWANCE = 4


def skip_dropped(lane: Lane[J]) -> None:
    while lane.waiting and lane.waiting[0].dropped:
        lane.waiting.popleft()


def form_batch(lane: Lane[J]) -> Batch[J] | None:
    """Takes the batch out of the lane. None if all of the lane's work had been dropped."""
    waiting, policy = lane.waiting, lane.model.policy
    if waiting[0].dropped:
        skip_dropped(lane)
        if not waiting:
            return None
    head = waiting[0]
    if head.rows == 1 and len(waiting) == 1:
        return Batch(lane, [waiting.pop()], 1, head.length)
    limit = lane.row_limit(head.length)
    # Work that was already cut can only go on in pieces.
    may_cut = lane.divisible and (policy.split or head.is_cut)
    rows = min(head.rows, limit) if may_cut else head.rows
    padding = 0
    if may_cut and head.row_lengths:
        rows, padding = _leading_rows(head, head.length, rows, _padding_allowance(lane, head.length))
    length = head.length
    batch = Batch(lane, [_cut(head, rows) if rows < head.rows else waiting.popleft()], rows, length)
    if waiting and rows < limit and lane.divisible and policy.merge and head.company > 1:
        if lane.padded:
            _add_similar_lengths(batch, padding)
        else:
            _add_in_order(batch, limit)
    return batch


def _cut(work: Work[J], rows: int) -> Work[J]:
    piece = Work(
        work.job, rows, work.arrived, work.length, work.start, work.company, True, False, work.row_lengths
    )
    work.is_cut = True
    work.start += rows
    work.rows -= rows
    if work.row_lengths:
        work.length = work.row_lengths[work.start]
    return piece


def _add_in_order(batch: Batch[J], limit: int) -> None:
    waiting, pieces, rows = batch.lane.waiting, batch.pieces, batch.rows
    company = pieces[0].company
    while waiting and rows < limit and len(pieces) < company:
        work = waiting[0]
        if work.company != company:
            break
        if work.dropped:
            waiting.popleft()
        elif rows + work.rows <= limit:
            pieces.append(waiting.popleft())
            rows += work.rows
        else:
            if batch.lane.model.policy.fixed_rows:
                pieces.append(_cut(work, limit - rows))
                rows = limit
            break
    batch.rows = rows


def _padding_allowance(lane: Lane[J], length: int) -> float:
    """How many positions of padding a batch may hold: they should cost less than another run would."""
    overhead = lane.costs.overhead_units
    return length / 2 if overhead is None else max(overhead, _LEAST_ALLOWANCE)


def _leading_rows(work: Work[J], length: int, most_rows: int, allowance: float) -> tuple[int, int]:
    """How many of a trimmed job's next rows can be padded to `length`, and the padding that this takes."""
    rows = padding = 0
    for row_length in work.row_lengths[work.start : work.start + min(most_rows, work.rows)]:
        if padding + length - row_length > allowance:
            break
        rows, padding = rows + 1, padding + length - row_length
    return rows, padding


def _add_similar_lengths(batch: Batch[J], padding: int) -> None:
    """Adds the work nearest in length, within the allowance. The batch holds `padding` positions so far."""
    lane, head = batch.lane, batch.pieces[0]
    allowance, limit = _padding_allowance(lane, head.length), lane.row_limit(head.length)
    candidates = [lane.waiting.popleft() for _ in range(min(len(lane.waiting), _LENGTH_CANDIDATES))]
    for work in sorted(candidates, key=lambda work: abs(work.length - head.length)):
        if work.dropped or work.company != head.company or work.job is head.job:
            continue
        length = max(batch.length, work.length)
        limit_then = limit if length == batch.length else min(limit, lane.row_limit(length))
        real = batch.rows * batch.length - padding
        left = allowance - (batch.rows * length - real)
        if work.row_lengths and work.rows > 1:
            rows, added = _leading_rows(work, length, max(0, limit_then - batch.rows), left)
        else:
            rows, added = work.rows, work.rows * (length - work.length)
        if not rows or added > left:
            continue
        if batch.rows + rows > limit_then or len(batch.pieces) >= head.company:
            break
        padding = batch.rows * length - real + added
        batch.pieces.append(_cut(work, rows) if rows < work.rows else work)
        batch.rows, batch.length, limit = batch.rows + rows, length, limit_then
    taken = set(batch.pieces)
    lane.waiting.extendleft(work for work in reversed(candidates) if work not in taken and not work.dropped)
