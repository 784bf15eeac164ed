"""The Python client. Its public names are those that `tilewire` itself offers."""

from tilewire.client.answers import Answer as Answer
from tilewire.client.answers import Choice as Choice
from tilewire.client.answers import Logprob as Logprob
from tilewire.client.answers import ModelInfo as ModelInfo
from tilewire.client.answers import Piece as Piece
from tilewire.client.answers import TokenLogprobs as TokenLogprobs
from tilewire.client.answers import Usage as Usage
from tilewire.client.asynchronous import AsyncClient as AsyncClient
from tilewire.client.blocking import Client as Client
from tilewire.client.errors import Error as Error
from tilewire.client.images import Image as Image
from tilewire.client.own_server import local as local
from tilewire.client.requests import Message as Message
from tilewire.client.requests import Options as Options
from tilewire.client.requests import Request as Request
