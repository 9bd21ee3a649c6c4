# A tiny model, in the form in which SpeechBrain's recognisers are published.
n_mels: 8
activation: !name:torch.nn.LeakyReLU
cnn_channels: (3, 4)
time_pooling_size: 4
output_neurons: 5
bos_index: 0
eos_index: 0
beam_size: 7
lm_weight: 0.40

normalizer: !new:speechbrain.processing.features.InputNormalization
    norm_type: global
compute_features: !new:speechbrain.lobes.features.Fbank
    n_mels: !ref <n_mels>
enc: !new:speechbrain.lobes.models.CRDNN.CRDNN
    input_shape: [null, null, !ref <n_mels>]
    activation: !ref <activation>
    cnn_channels: !ref <cnn_channels>
    time_pooling: True
    time_pooling_size: !ref <time_pooling_size>
    rnn_class: !name:speechbrain.nnet.RNN.LSTM
    rnn_layers: 2
    rnn_neurons: 6
    dnn_neurons: 7
emb: !new:speechbrain.nnet.embedding.Embedding [!ref <output_neurons>, 3]
dec: !new:speechbrain.nnet.RNN.AttentionalRNNDecoder
    {enc_dim: 7, input_size: 3, rnn_type: gru, attn_type: location, hidden_size: 9, attn_dim: 10,
     num_layers: 1, scaling: 1.0, channels: 2, kernel_size: 4}
ctc_lin: !new:speechbrain.nnet.linear.Linear {input_size: 7, n_neurons: 5}
seq_lin: !new:speechbrain.nnet.linear.Linear {input_size: 9, n_neurons: 5}
asr_model: !new:torch.nn.ModuleList
    - [!ref <enc>, !ref <emb>, !ref <dec>, !ref <ctc_lin>, !ref <seq_lin>]
lm_model: !new:speechbrain.lobes.models.RNNLM.RNNLM
    {output_neurons: 5, embedding_dim: 3, rnn_neurons: 4, dnn_neurons: 6, return_hidden: True}

rnnlm_scorer: !new:speechbrain.decoders.scorer.RNNLMScorer
    language_model: !ref <lm_model>
    temperature: 1.1
scorer: !new:speechbrain.decoders.scorer.ScorerBuilder
    full_scorers: [!ref <rnnlm_scorer>]
    weights:
        rnnlm: !ref <lm_weight>
decoder: !new:speechbrain.decoders.S2SRNNBeamSearcher
    embedding: !ref <emb>
    decoder: !ref <dec>
    linear: !ref <seq_lin>
    bos_index: !ref <bos_index>
    eos_index: !ref <eos_index>
    min_decode_ratio: 0.0
    max_decode_ratio: 1.0
    beam_size: !ref <beam_size>
    scorer: !ref <scorer>
