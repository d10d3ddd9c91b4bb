"""transformers has no class for question answering with NomicBERT, so this is BERT's head on that encoder."""

import torch
import transformers


class NomicBertForQuestionAnswering(transformers.NomicBertPreTrainedModel):
    forward = transformers.BertForQuestionAnswering.forward
    bert = property(lambda self: self.nomic_bert)

    def __init__(self, config):
        super().__init__(config)
        self.nomic_bert = transformers.NomicBertModel(config, add_pooling_layer=False)
        self.qa_outputs = torch.nn.Linear(config.hidden_size, 2)
        self.post_init()
