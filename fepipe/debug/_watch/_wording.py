"""Say in a script's terms what the checks say in an Estimator's."""

import re
from dataclasses import replace

from fepipe.debug._check._findings import Finding

# The name of an op that stands for a stretch of the script's own code.
OWN_CODE = "the script"
_PHRASES = {
    r"give the UpdateOp a clip_norm|clip with UpdateOp\(clip_norm=1.0\)": "clip the gradients",
    r", as with Normalize, Minmax or ToFloat": ": subtract the mean, and divide by the standard deviation",
    r"with Normalize or Minmax": "by standardising it",
    r"Only augmentation needs mode='train'": "Only augmentation is for training alone",
    r"Give the op mode='train'": "Do this in training alone",
    r"balance the batches with BatchDataset": "balance the batches",
    r"use Batch\(drop_last=True\)": "drop the last, short batch",
    r"clip the key in the Pipeline": "clip the value as it is loaded",
    r"Use mixed_precision='bfloat16'": "Use bfloat16",
    r" MemoryTrace names what holds it\.": "",
}


def _reworded(text: str) -> str:
    for phrase, own in _PHRASES.items():
        text = re.sub(phrase, own, text)
    return text


def for_a_script(finding: Finding) -> Finding:
    symptoms = tuple(map(for_a_script, finding.symptoms))
    op = None if finding.op == OWN_CODE else finding.op
    return replace(finding, op=op, evidence=_reworded(finding.evidence), fix=_reworded(finding.fix), symptoms=symptoms)
