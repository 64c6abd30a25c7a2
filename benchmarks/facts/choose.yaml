# The questions are model-written. They serve to compare two backends, not to rate a model.
task: facts_choose
dataset_path: json
dataset_kwargs: {data_files: {test: benchmarks/facts/facts.jsonl}}
test_split: test
doc_to_text: "Question: {{question}}\nAnswer:"
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: acc_norm}]
