# Each kernel source is compiled once for each instruction set, and all go into one library with a plain C interface.
# It is not linked to PyTorch. Loaded after it, it finds PyTorch's OpenMP runtime in place and shares its threads.

OUT = ../custom_ops.so
BUILD = ../build/custom_ops
OPTIMISE = -O3
# Set by CI (-Werror) and by the sanitizer build.
EXTRA =

MACHINE := $(shell $(CXX) -dumpmachine)
ISAS := portable $(if $(findstring x86_64,$(MACHINE)),avx2 avx512)
FLAGS_avx2 := -mavx2 -mfma
FLAGS_avx512 := -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma

# An assembler from before 2021 lacks this instruction, and the library then does without it.
AVX_VNNI := $(shell echo '{vex} vpdpbusd %ymm0, %ymm1, %ymm2' | $(CXX) -x assembler -c - -o /dev/null 2>/dev/null && echo yes)

KERNELS := $(filter-out cpu.cpp,$(wildcard *.cpp))
HEADERS := $(wildcard *.h) Makefile
OBJECTS := $(BUILD)/cpu.o $(foreach isa,$(ISAS),$(KERNELS:%.cpp=$(BUILD)/$(isa)/%.o))
COMPILE = $(CXX) -std=c++17 $(OPTIMISE) -fPIC -fopenmp -fvisibility=hidden -ffp-contract=fast -fno-math-errno \
	-Wall -Wextra -Wshadow $(if $(AVX_VNNI),-DASSEMBLES_AVX_VNNI) $(EXTRA)

$(OUT): $(OBJECTS)
	$(COMPILE) -shared $^ -o $@.tmp && mv $@.tmp $@

$(BUILD)/cpu.o: cpu.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

define RULE
$(BUILD)/$(1)/%.o: %.cpp $(HEADERS)
	@mkdir -p $$(@D)
	$$(COMPILE) -DISA=$(1) $$(FLAGS_$(1)) -c $$< -o $$@
endef
$(foreach isa,$(ISAS),$(eval $(call RULE,$(isa))))
