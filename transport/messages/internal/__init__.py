"""What the processes of one node say to each other. They are always of one release."""

from .broker import BrokerMessage
from .link import LinkMessage
from .reader import ReaderMessage
from .supervisor import SupervisorMessage
from .writer import WriterMessage

InternalMessage = BrokerMessage | WriterMessage | ReaderMessage | LinkMessage | SupervisorMessage
