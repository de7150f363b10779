"""A group's sends and receives."""

import datetime
import functools
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import ANY_RANK
from horovod.common.runtime import runtime
from horovod.torch.compiler import never_compiled
from horovod.torch.distributed.buffers import targets_for
from horovod.torch.distributed.channel import Channel
from horovod.torch.distributed.direct import BRIEF_SECONDS
from horovod.torch.distributed.ordering import MAIN_SEQUENCE, this_thread
from horovod.torch.distributed.pending import Pending
from horovod.torch.distributed.timeouts import Timeout
from horovod.torch.distributed.work import Work

_init_work = dist.Work.__init__


@never_compiled
class Message(Work):
    """Most are waited for at once and finish soon, and so never need a Pending."""

    has_pending = False

    def __init__(self, post: "Post", op: Op, tensors: list[Tensor], peer: int) -> None:
        _init_work(self)
        self._post, self._op, self._outputs, self._peer = post, op, tensors, peer

    @functools.cached_property
    def pending(self) -> Pending:  # type: ignore[override]
        self.has_pending = True
        return Pending(self._op, None, None, self._post.timeout)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout or self.has_pending:
            return super().wait(timeout)
        return self._op.wait_for(BRIEF_SECONDS) or super().wait()

    def is_completed(self) -> bool:
        """Has no timeout: programs poll a receive for as long as they train, as for a stop flag."""
        return self.pending.poll() and super().is_completed()

    def source_rank(self) -> int:
        if self._peer == ANY_RANK:
            self.wait()
            self._peer = self._op.value()
        return self._post.ranks.index(self._peer)

    _source_rank = source_rank


class Post:
    """Messages match by group and tag, and within a future's callback also by that callback."""

    def __init__(self, channel: Channel, ranks: list[int], timeout: Timeout) -> None:
        self.ranks, self.timeout, self._channel = ranks, timeout, channel
        self.send, self.receive = runtime.session.send, runtime.session.receive
        self._name, self._set_id = channel.name.encode(), channel.set_id

    def start(self, call: Callable[..., Op], tensors: list[Tensor], peer: int, tag: int) -> Work:
        """`call` is self.send or self.receive, and `peer` a global rank."""
        tensor, finish = tensors[0], None
        if tensor.is_neg() or tensor.is_conj():
            (tensor,), copy_back = targets_for(tensors)
            finish = copy_back if call is self.receive else None
        elif tensor.is_cpu and this_thread.sequence is MAIN_SEQUENCE and not self.timeout.refusal:
            return Message(self, call(tensor, peer, tag, self._name, self._set_id), tensors, peer)
        arguments = tensor, peer, tag, self._channel.name_for_messages(), self._set_id
        pending = self._channel.launch(lambda: call(*arguments), [tensor], [], finish)
        pending.guard(tensors)
        message = Message(self, pending.op, tensors, peer)
        message.pending, message.has_pending = pending, True
        return message
