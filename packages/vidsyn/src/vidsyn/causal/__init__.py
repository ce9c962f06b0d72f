"""The causal branch of stage 2: gated fusion, causal token selection (CTS) and causal token grounding (CTG).

The branch only reads the backbone's features and affects it through gradients, so generation can omit it.
"""
