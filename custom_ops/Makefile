# Builds two libraries with a plain C interface. Each kernel source is compiled once for each instruction set.
#
# libengine.so answers requests, on its own threads.
# custom_ops.so trains. It is linked neither to PyTorch nor to OpenMP, but is handed PyTorch's threads when it is loaded.

OUT = ../custom_ops.so
ENGINE_OUT = $(dir $(OUT))libengine.so
BUILD = ../build/custom_ops
OPTIMISE = -O3
# Set by CI (-Werror) and by the builds of tests/native/Makefile.
EXTRA =

MACHINE := $(shell $(CXX) -dumpmachine)
ISAS := portable $(if $(findstring x86_64,$(MACHINE)),avx2 avx512) $(if $(filter aarch64% arm64%,$(MACHINE)),neon)
FLAGS_avx2 := -mavx2 -mfma -DUSES_AVX2
FLAGS_avx512 := -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -DUSES_AVX512
FLAGS_neon := -DUSES_NEON

# An assembler from before 2021 lacks these instructions, and the libraries then do without them.
assembles = $(shell mkdir -p $(BUILD) && printf '$(2)\n' > $(BUILD)/$(1).s && \
	$(CXX) -c $(BUILD)/$(1).s -o $(BUILD)/$(1).probe 2>/dev/null && echo -DASSEMBLES_$(1))
AVX_VNNI := {vex} vpdpbusd %%ymm0, %%ymm1, %%ymm2
AMX := tilezero %%tmm0
MMLA := .arch armv8.6-a\nsmmla v0.4s, v1.16b, v2.16b
ASSEMBLES := $(foreach name,AVX_VNNI AMX MMLA,$(call assembles,$(name),$($(name))))

ONCE := cpu.cpp thread_pool.cpp openmp.cpp
SHARED_KERNELS := multiply.cpp micro_kernels/table.cpp
ENGINE_KERNELS := engine.cpp engine_attention.cpp dense.cpp packing.cpp
TRAINING_KERNELS := $(filter-out $(ONCE) $(SHARED_KERNELS) $(ENGINE_KERNELS),$(wildcard *.cpp))
objects = $(foreach isa,$(ISAS),$(1:%.cpp=$(BUILD)/$(isa)/%.o))
SHARED := $(BUILD)/cpu.o $(call objects,$(SHARED_KERNELS))
HEADERS := $(wildcard *.h micro_kernels/*.h) Makefile
COMPILE = $(CXX) -std=c++17 $(OPTIMISE) -fPIC -pthread -fvisibility=hidden -ffp-contract=fast -fno-math-errno \
	-Wall -Wextra -Wshadow $(EXTRA)

.PHONY: all engine
all: $(ENGINE_OUT) $(OUT)
engine: $(ENGINE_OUT)

$(ENGINE_OUT): $(SHARED) $(BUILD)/thread_pool.o $(call objects,$(ENGINE_KERNELS))
	$(COMPILE) -shared $^ -o $@.tmp && mv $@.tmp $@

$(OUT): $(SHARED) $(BUILD)/openmp.o $(call objects,$(TRAINING_KERNELS))
	$(COMPILE) -shared $^ -o $@.tmp && mv $@.tmp $@

$(ONCE:%.cpp=$(BUILD)/%.o): $(BUILD)/%.o: %.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(COMPILE) -I. -c $< -o $@

define RULE
$(BUILD)/$(1)/%.o: %.cpp $(HEADERS)
	@mkdir -p $$(@D)
	$$(COMPILE) -I. -DISA=$(1) -DBUILD_$(1) $$(FLAGS_$(1)) $$(ASSEMBLES) -c $$< -o $$@
endef
$(foreach isa,$(ISAS),$(eval $(call RULE,$(isa))))
