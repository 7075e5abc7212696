// --inputs-from: the prompt as a dump of reference or probe gives it.
#pragma once

#include "prompt.h"

Prompt read_inputs(const Options &options, const llama_model *model);
