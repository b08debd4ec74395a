/* BERT and RoBERTa, as embedders or with a classifier. The head leaves each sequence's vector in hidden_states. */
#pragma once

#include "tp_worker/models/builder.h"

void bert_record(Builder *b, const ModelConfig *config);
