"""Values as MessagePack, with arrays and large buffers attached beside it."""

import functools
import sys
import typing
from io import BytesIO
from typing import Any

import msgspec
import msgspec.inspect
from msgspec.msgpack import Decoder, Encoder, Ext

from .._core import GpuBuffer
from .._engine import RegionSlice, RemoteRegion, byte_view, is_on_gpu, plain_view
from .._errors import UnsupportedError
from .._pipe import Feature, too_large
from ..tensors import RemoteTensorSet, TensorSet
from . import _arrays, _tensors
from ._frames import HEADER, MAX_ATTACHMENTS, Attachments, Frame, with_attachments

# MessagePack's extension codes.
REMOTE_REGION = 1
ARRAY = 2
BUFFER = 3
TENSOR = 4
REMOTE_TENSOR_SET = 5

INLINE_ARRAY_BYTES = 1024
INLINE_BUFFER_BYTES = 16 << 10
# msgspec has no hook for buffers, so they are searched for; but not through all of a large value.
SEARCHED_VALUES = 1024
_BUFFERS = frozenset({bytes, bytearray, memoryview})

_pack_header = HEADER.pack
_array_decoder = Decoder(tuple[Any, list[int], bytes | int])
_tensor_decoder = Decoder(tuple[str, str, list[int], bytes | int])
_index_decoder = Decoder(int)


class Malformed(Exception):
    """Bytes from the peer are no value, or not one of the type that is wanted."""


def _is_searched(value: Any) -> bool:
    """Whether it may be a large buffer, or hold one."""
    kind = type(value)
    if kind is bytes or kind is bytearray:
        return len(value) > INLINE_BUFFER_BYTES
    return kind is tuple or kind is list or kind is dict or kind is memoryview


class Packer:
    """Makes frames of values. It is not for two threads."""

    def __init__(self, max_size: int = sys.maxsize, features: Feature = Feature.NONE) -> None:
        self._encode = Encoder(enc_hook=self._encode_other).encode
        self._attachments: list[Any] = []
        self._search_budget = self._depth = 0
        self._max_size = max_size
        self._features = features
        self._nbytes = 0  # of this value's arrays and large buffers so far

    def frame(self, kind: int, call_id: int, prefix: bytes, value: object) -> Frame:
        """Raises `TypeError` or `ValueError` for a value that cannot be sent.

        Raises `UnsupportedError` for one that is too new for the peer, or on a GPU without CUDA.
        """
        try:
            try:
                body = self._body(value, SEARCHED_VALUES)
            except BufferError:  # a scattered memoryview lies beyond the search
                self._attachments.clear()
                body = self._body(value, sys.maxsize)
            if self._attachments:
                return with_attachments(kind, call_id, prefix + body, self._attachments)
            return b"".join((_pack_header(kind, call_id), prefix, body))
        except RecursionError:
            raise ValueError(
                "the value cannot be sent: it is nested too deeply, or contains itself"
            ) from None
        except (OverflowError, BufferError, msgspec.EncodeError) as error:
            raise ValueError(f"the value cannot be sent: {error}") from None
        finally:
            if self._attachments:
                self._attachments.clear()
            del value  # or a traceback would keep the caller's buffers exported

    def _body(self, value: object, search_budget: int) -> bytes:
        self._search_budget = search_budget
        self._depth = self._nbytes = 0
        return self._encode(self._detach(value) if _is_searched(value) else value)

    def _count(self, nbytes: int) -> None:
        """Refuse what is too large before it is copied."""
        self._nbytes += nbytes
        if self._nbytes > self._max_size:
            raise too_large(f"at least {self._nbytes}", self._max_size)

    def _detach(self, value: Any) -> object:
        """The value with a reference in place of each large buffer."""
        kind = type(value)
        if not (kind is tuple or kind is list or kind is dict):
            self._count(plain_view(value).nbytes)
            view = byte_view(value, True)
            return self._refer_to(view) if len(view) > INLINE_BUFFER_BYTES else view
        self._search_budget -= len(value)
        members = value.values() if kind is dict else value
        if self._search_budget < 0:
            return value
        for one in members:
            if _is_searched(one):
                break
        else:
            return value
        self._depth += 1
        if self._depth > SEARCHED_VALUES:  # compiled, this recursion has no other limit
            raise RecursionError
        members = [self._detach(one) if _is_searched(one) else one for one in members]
        self._depth -= 1
        return dict(zip(value, members, strict=True)) if kind is dict else members

    def _attach(self, buffer: object) -> int | None:
        if len(self._attachments) == MAX_ATTACHMENTS:
            return None
        self._attachments.append(buffer)
        return len(self._attachments) - 1

    def _refer_to(self, buffer: memoryview | RegionSlice) -> object:
        index = self._attach(buffer)
        if index is None:
            return buffer.view if isinstance(buffer, RegionSlice) else buffer
        return Ext(BUFFER, msgspec.msgpack.encode(index))

    def _encode_other(self, value: Any) -> object:
        if isinstance(value, RemoteRegion):
            return Ext(REMOTE_REGION, value.to_bytes())
        if isinstance(value, RegionSlice):
            return self._refer_to(value)
        if _arrays.is_array(value):
            if _tensors.has_tensor_dtype(value):
                return self._encode_tensor(value)
            self._count(value.nbytes)
            description, data = _arrays.take_apart(value)
            return Ext(ARRAY, msgspec.msgpack.encode((description, value.shape, self._place(data))))
        if (plain := _arrays.plain_scalar(value)) is not None:
            return plain
        if _tensors.is_tensor(value):
            return self._encode_tensor(value)
        if isinstance(value, RemoteTensorSet):
            self._need_tensors(value)
            return Ext(REMOTE_TENSOR_SET, value.to_bytes())
        if isinstance(value, TensorSet):
            raise TypeError("a TensorSet cannot be sent. Send its .remote, or the tensors")
        raise TypeError(
            f"a {type(value).__name__} cannot be sent. Use plain values, dataclasses, "
            "msgspec Structs, buffers, arrays, tensors or RemoteRegions"
        )

    def _encode_tensor(self, tensor: Any) -> Ext:
        self._need_tensors(tensor)
        if is_on_gpu(tensor):
            return self._encode_on_gpu(tensor)
        view = plain_view(tensor)
        self._count(view.nbytes)
        library, dtype, data = _tensors.take_apart(tensor, view)
        return Ext(TENSOR, msgspec.msgpack.encode((library, dtype, view.shape, self._place(data))))

    def _encode_on_gpu(self, tensor: Any) -> Ext:
        """It is attached whatever its size, as only the sender can wait for its bytes."""
        buffer = GpuBuffer(tensor, is_filled=False, most=self._max_size)
        self._count(len(buffer))
        if (where := self._attach(buffer) if buffer else b"") is None:
            raise ValueError(f"a value has at most {MAX_ATTACHMENTS} tensors that are on a GPU")
        library, dtype = _tensors.kind_of(tensor, buffer.view)
        return Ext(TENSOR, msgspec.msgpack.encode((library, dtype, buffer.view.shape, where)))

    def _need_tensors(self, value: object) -> None:
        if Feature.TENSORS not in self._features:
            raise UnsupportedError(
                f"the peer's aiordma is too old to receive this {type(value).__name__}. "
                "Upgrade it, or send NumPy arrays of standard dtypes."
            )

    def _place(self, data: memoryview) -> memoryview | int:
        """An array's bytes if they travel inline, or else their attachment's index."""
        index = self._attach(data) if len(data) > INLINE_ARRAY_BYTES else None
        return data if index is None else index


class Extensions:
    """Decodes the extensions of one message."""

    def __init__(self, attachments: Attachments) -> None:
        self.attachments = attachments
        self.used: dict[int, None] = {}

    def decode(self, code: int, data: memoryview) -> object:
        if code == REMOTE_REGION:
            return RemoteRegion.from_bytes(data)
        if code == BUFFER:
            return self._take(_index_decoder.decode(data)).getvalue()
        if code == ARRAY:
            description, shape, where = _array_decoder.decode(data)
            return _arrays.put_together(description, shape, self._bytes_at(where))
        if code == REMOTE_TENSOR_SET:
            return RemoteTensorSet.from_bytes(data)
        if code == TENSOR:
            library, dtype, shape, where = _tensor_decoder.decode(data)
            return _tensors.put_together(library, dtype, shape, self._bytes_at(where))
        raise ValueError(f"the MessagePack extension {code} is unknown")

    def decode_buffers(self, code: int, data: memoryview) -> object:
        return self.decode(code, data) if code == BUFFER else Ext(code, bytes(data))

    def rewind(self, count: int) -> None:
        """Forget all but the first `count` uses, to decode a value again."""
        while len(self.used) > count:
            self.used.popitem()

    def _bytes_at(self, where: bytes | int) -> memoryview:
        return (self._take(where) if isinstance(where, int) else BytesIO(where)).getbuffer()

    def _take(self, index: int) -> BytesIO:
        # Each may be used once, or a short message could cause many copies of a large one.
        if index in self.used or not 0 <= index < len(self.attachments):
            raise ValueError("a value refers to an attachment that is missing, or was used")
        self.used[index] = None
        return self.attachments[index]


def _check_other(kind: Any, value: object) -> object:
    """msgspec goes on to check that the value is an instance of the class."""
    if type(value) is kind:
        return value
    if library := _tensors.library_of_type(typing.get_origin(kind) or kind):
        value = _tensors.convert(value, library)
    if _arrays.is_array_type(kind) and _arrays.is_array(value):
        _arrays.check_dtype(kind, value)
    elif kind is RemoteRegion and isinstance(value, bytes):
        raise TypeError(
            "Expected `RemoteRegion`, got `bytes`. A region travels as its bytes: "
            "pass `region.remote`"
        )
    return value


def _malformed(error: Exception) -> Malformed:
    return Malformed(str(error)[:500] or type(error).__name__)


class Unpacker:
    """Makes values of one type. Its methods raise only `Malformed`, whatever the bytes."""

    def __init__(self, kind: Any) -> None:
        """Raises `TypeError` for a type that no value on the wire can have."""
        _check_receivable(msgspec.inspect.type_info(kind), set())
        self._kind = kind
        self._decode = self._decoder(Extensions(())).decode
        # Making a decoder is slow, so they are kept: one for each thread that has needed one.
        self._idle: list[tuple[Extensions, Decoder[Any]]] = []

    def unpack(self, body: Any, attachments: Attachments) -> Any:
        if attachments:
            return self.unpack_part(body, Extensions(attachments))
        try:
            return self._decode(body)
        except Exception as error:  # NumPy and a type's own checks may raise anything
            raise _malformed(error) from None

    def unpack_part(self, body: Any, extensions: Extensions) -> Any:
        """One of several values that share a message's attachments."""
        if not extensions.attachments:
            return self.unpack(body, ())
        try:
            own, decoder = self._idle.pop()
        except IndexError:
            own = Extensions(())
            decoder = self._decoder(own)
        own.attachments, own.used = extensions.attachments, extensions.used
        try:
            return self._decode_attached(body, extensions, decoder)
        except Exception as error:
            raise _malformed(error) from None
        finally:
            own.attachments, own.used = (), {}
            self._idle.append((own, decoder))

    def _decoder(self, extensions: Extensions) -> "Decoder[Any]":
        return Decoder(self._kind, dec_hook=_check_other, ext_hook=extensions.decode)

    def _decode_attached(self, body: Any, extensions: Extensions, decoder: "Decoder[Any]") -> Any:
        """Finish with the typed decoder, so that a value's size never changes its type."""
        used = len(extensions.used)
        try:
            return decoder.decode(body)
        except msgspec.ValidationError:  # it takes no extension where `bytes` are wanted
            extensions.rewind(used)
        try:
            plain = msgspec.msgpack.decode(body, ext_hook=extensions.decode)
            return msgspec.convert(plain, self._kind, dec_hook=_check_other, builtin_types=_BUFFERS)
        except (TypeError, msgspec.ValidationError):  # it refuses more, such as tuples in a `set`
            extensions.rewind(used)
        plain = msgspec.msgpack.decode(body, ext_hook=extensions.decode_buffers)
        return decoder.decode(msgspec.msgpack.encode(plain))  # which copies the buffers


def _check_receivable(info: object, seen: set[int]) -> None:
    if id(info) in seen:  # a type may contain itself
        return
    # These two cannot pass through plain values, as attached buffers must.
    if isinstance(info, msgspec.inspect.RawType):
        raise TypeError("a Raw cannot be received; send bytes")
    if isinstance(info, msgspec.inspect.DictType) and _is_map(info.key_type):
        raise TypeError("a dict whose keys have fields cannot be received; send a list of pairs")
    if isinstance(info, msgspec.inspect.CustomType):
        if info.cls not in (RemoteRegion, RemoteTensorSet, object) and not _is_array_class(
            info.cls
        ):
            raise TypeError(f"a {info.cls.__name__} cannot be received")
    elif isinstance(info, msgspec.inspect.Type | msgspec.inspect.Field | tuple):
        seen.add(id(info))
        for member in info if isinstance(info, tuple) else msgspec.structs.astuple(info):
            _check_receivable(member, seen)


def _is_array_class(kind: object) -> bool:
    return _tensors.library_of_type(typing.get_origin(kind) or kind) is not None


def _is_map(info: msgspec.inspect.Type) -> bool:
    if isinstance(info, msgspec.inspect.StructType):
        return not info.array_like
    return isinstance(info, msgspec.inspect.DataclassType)


unpacker_for = functools.lru_cache(maxsize=256)(Unpacker)
UNTYPED = Unpacker(Any)
