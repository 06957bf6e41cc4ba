"""Serves the requests of `sync --via`, each under the grants that the peer has at that moment."""

from typing import assert_never

from ....model.errors import InvalidConfigError
from ....transport.messages.carrying import (
    CarryRequest,
    CloseParcel,
    OpenParcel,
    PlanParcel,
    ReadPage,
    StorePage,
)
from ....transport.messages.envelope import Body
from ..condition import OwnCondition
from ..mesh import Mesh
from ..outbox import Outbox
from .errands import Errand
from .loading import Loading
from .unloading import Unloading


class Carrier:
    def __init__(self, mesh: Mesh, outbox: Outbox, condition: OwnCondition, instance: int) -> None:
        self._mesh = mesh
        self._unloading = Unloading(mesh, outbox, instance)
        self._loading = Loading(mesh, outbox, condition, instance)

    def serve(self, request: CarryRequest) -> Errand[Body]:
        yield self._mesh.holdings.catch_up
        known = self._mesh.book.peers.get(request.name)
        if known is None or known.peer.key != request.key:
            raise InvalidConfigError(
                f"the running node does not list {request.name} with that key. "
                "See `tidelog status`."
            )
        match request:
            case OpenParcel():
                return (yield from self._unloading.open(known, request))
            case StorePage():
                return (yield from self._unloading.store(known, request))
            case CloseParcel():
                return (yield from self._unloading.close(known, request))
            case PlanParcel():
                return (yield from self._loading.plan(known, request))
            case ReadPage():
                return (yield from self._loading.read(known, request))
            case _:
                assert_never(request)
