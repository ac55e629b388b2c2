from jspec.corpus.config import CorpusConfig as CorpusConfig
