//! The tokenizer classes of transformers 5, which take the vocabulary from `tokenizer.json` and bring their own rules
//! for normalising and splitting text. Those rules often differ from the file's: SmolLM2 loses its split at digits.

use serde_json::Value;

/// Model types for which transformers ignores the class that the folder names, and runs `tokenizer.json` as written.
const MODELS_WITHOUT_CLASS: &str = "arctic aria bigbird_pegasus chatlm ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 \
    glm4_moe glm4_moe_lite glm4v glm4v_moe gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat \
    hyperclovax internlm2 internlm3 iquestcoder jamba llava llava_next minicpm3 minicpmv minimax_m2 ministral \
    ministral3 mistral mistral3 mistral_large4 mixtral modernbert modernbert-decoder molmo molmo2 nemotron olmo2 olmo3 \
    olmo_hybrid persimmon phi3 phi3_v phimoe pixtral qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp smolvlm stablelm \
    umt5 vipllava xlm-roberta-xl";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Class {
    Bert,
    Gemma,
    Gpt2,
    Llama,
    Qwen2,
    Roberta,
    T5,
    XlmRoberta,
}

impl Class {
    /// The class that `AutoTokenizer` picks, if it is one of these.
    pub fn choose(
        class_name: Option<&str>,
        model_type: Option<&str>,
        definition: &Value,
    ) -> Option<Self> {
        let class = match (class_name, model_type) {
            (_, Some(model_type))
                if MODELS_WITHOUT_CLASS.split(' ').any(|listed| listed == model_type) =>
            {
                None
            }
            (_, Some("qwen2")) => Some(Self::Qwen2),
            (Some(name), _) => Self::named(name),
            (None, Some(model_type)) => Self::of_model(model_type),
            (None, None) => None,
        }?;

        // A folder may name a class that cannot use its vocabulary.
        let model = &definition["model"];
        let byte_level = definition["pre_tokenizer"].to_string().contains("\"ByteLevel\"");
        let fits = match class {
            Self::Bert => model["vocab"].is_object() && model["merges"].is_null(),
            Self::Gemma | Self::Llama => model["merges"].is_array() && !byte_level,
            Self::Gpt2 | Self::Qwen2 | Self::Roberta => model["merges"].is_array() && byte_level,
            Self::T5 | Self::XlmRoberta => model["vocab"].is_array(),
        };
        fits.then_some(class)
    }

    fn named(name: &str) -> Option<Self> {
        match name.trim_end_matches("Fast") {
            "BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer" => Some(Self::Bert),
            "GemmaTokenizer" => Some(Self::Gemma),
            "GPT2Tokenizer" => Some(Self::Gpt2),
            "LlamaTokenizer" => Some(Self::Llama),
            "Qwen2Tokenizer" => Some(Self::Qwen2),
            "RobertaTokenizer" | "BartTokenizer" => Some(Self::Roberta),
            "T5Tokenizer" => Some(Self::T5),
            "XLMRobertaTokenizer" => Some(Self::XlmRoberta),
            _ => None,
        }
    }

    fn of_model(model_type: &str) -> Option<Self> {
        match model_type {
            "bert" | "distilbert" | "electra" => Some(Self::Bert),
            "gemma" | "gemma2" | "gemma3" | "gemma3_text" => Some(Self::Gemma),
            "gpt2" | "gpt_neo" | "gptj" | "opt" | "phi" | "starcoder2" => Some(Self::Gpt2),
            "qwen2_moe" | "qwen3" | "qwen3_moe" => Some(Self::Qwen2),
            "bart" | "longformer" | "roberta" => Some(Self::Roberta),
            "mt5" | "t5" => Some(Self::T5),
            "xlm-roberta" => Some(Self::XlmRoberta),
            _ => None,
        }
    }

    /// The token for each role that the folder does not mention.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Bert => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "[SEP]"),
                ("pad_token", "[PAD]"),
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
            ],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Roberta | Self::XlmRoberta => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("sep_token", "</s>"),
                ("pad_token", "<pad>"),
                ("cls_token", "<s>"),
                ("mask_token", "<mask>"),
            ],
            Self::T5 => &[("eos_token", "</s>"), ("unk_token", "<unk>"), ("pad_token", "<pad>")],
        }
    }

    /// The roles of the tokens that go before and after a text, for a class that overrules the file on that.
    pub fn surrounding_roles(self) -> Option<(Option<&'static str>, &'static str)> {
        match self {
            Self::Bert | Self::Roberta => Some((Some("cls_token"), "sep_token")),
            Self::XlmRoberta => Some((Some("bos_token"), "eos_token")),
            Self::T5 => Some((None, "eos_token")),
            Self::Gemma | Self::Gpt2 | Self::Llama | Self::Qwen2 => None,
        }
    }
}
