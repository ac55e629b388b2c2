from jspec.corpus.endpoint import Endpoint as Endpoint
