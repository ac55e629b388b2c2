from jspec.corpus.build import build_corpus as build_corpus
