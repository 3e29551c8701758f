"""Reads the tokenizer of a client's model, in an actor of its own: no process that stays then has to import torch."""

from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from sandloop.actors.engines.protocol import Vocabulary
from sandloop.actors.errors import BadInputError
from sandloop.actors.modeling.settings import ModelSettings
from sandloop.actors.tokens.template import ChatTemplate


class VocabularyReader:
    """The part of an actor that lives for one call."""

    async def read(self, model: ModelSettings, template_variables: Mapping[str, Any]) -> Vocabulary:
        """The template is compiled too, so that a bad one is refused now and not in each episode."""
        from sandloop.actors.engines.vocabulary import load_vocabulary

        try:
            vocabulary = load_vocabulary(model)
            ChatTemplate(vocabulary, template_variables)
        except (OSError, ValueError, TemplateError) as error:
            raise BadInputError(str(error).partition("\n")[0]) from None
        return vocabulary
