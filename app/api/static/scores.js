// The format and description of each activation's scores. Only softmax scores sum to 1.

export const SCORE_FORMATS = {
  softmax: {
    formatScore: (score) => `${(100 * score).toFixed(1)}%`,
    description: "",
    scope: "Any other subject is still assigned one of them.",
  },
  sigmoid: {
    formatScore: (score) => score.toFixed(3),
    description: "Each class is scored independently from 0 to 1. Any number of classes may apply.",
    scope: "Each is scored independently.",
  },
  none: {
    formatScore: (score) => score.toPrecision(4),
    description: "These are the model's raw values, not probabilities.",
    scope: "Its scores are raw values.",
  },
};
