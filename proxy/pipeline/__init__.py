"""The one path that every model request takes, whatever its dialect. `Pipeline.handle_request` shows all of it."""

from proxy.pipeline.pipeline import Client, Pipeline
from proxy.pipeline.provider_call import ProviderCall
from proxy.pipeline.request import Caller, IncomingRequest
from proxy.pipeline.retry import ErrorResponse
from proxy.pipeline.substitution import StepResponse

__all__ = ["Caller", "Client", "ErrorResponse", "IncomingRequest", "Pipeline", "ProviderCall", "StepResponse"]
