"""Tests of bias model fitting against scikit-learn, the paper and the bundled models."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MinMaxScaler

from cfdebias.bias_model.config import FEATURE_SETS, get_bias_model_config
from cfdebias.bias_model.model import BiasModel, fit_bias_model, load_bundled_bias_model
from cfdebias.core.arrays import softmax
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.datasets import demo
from cfdebias.io import read_dataset


def test_fit_bias_model_matches_scikit_learn_on_min_max_scaled_features():
    task = BUILT_IN_TASKS["fever"]
    dataset = read_dataset(demo.generate_rows("fever", "train", 400), task)
    model = fit_bias_model(dataset, task, get_bias_model_config(task, "as_released"))
    features = np.vstack(list(model.extractor.iter_feature_chunks(dataset.pair_frame)))
    scaled_features = MinMaxScaler().fit_transform(features)
    reference_model = LogisticRegression(tol=1e-9, max_iter=5000)
    reference_model.fit(scaled_features, dataset.encode_labels(task))
    restored_model = BiasModel.from_dict(model.to_dict())
    actual = softmax(restored_model.compute_logits(dataset.pair_frame))
    np.testing.assert_allclose(actual, reference_model.predict_proba(scaled_features), atol=2e-3)


@pytest.mark.parametrize("task_name", sorted(BUILT_IN_TASKS))
@pytest.mark.parametrize("feature_set", FEATURE_SETS)
def test_bundled_bias_model_has_configured_features_and_classes(task_name, feature_set):
    task = BUILT_IN_TASKS[task_name]
    model = load_bundled_bias_model(task, feature_set)
    assert model.extractor.feature_names == get_bias_model_config(task, feature_set).features
    assert model.classes == task.classes


@pytest.mark.slow
def test_fit_bias_model_reproduces_published_and_bundled_models(real_data_directory):
    def refit_bundled_model(task_name, file_name):
        task = BUILT_IN_TASKS[task_name]
        dataset = read_dataset(real_data_directory / "data" / task_name / file_name, task)
        model = fit_bias_model(dataset, task, get_bias_model_config(task, "as_released"))
        bundled_model = load_bundled_bias_model(task, "as_released")
        np.testing.assert_allclose(model.weights, bundled_model.weights, atol=1e-3)
        return model

    mnli_model = refit_bundled_model("mnli", "train.jsonl.gz")
    qqp_model = refit_bundled_model("qqp", "pairs.jsonl.gz")
    full_overlap_probs = softmax(mnli_model.weights[0] + mnli_model.intercept)
    assert full_overlap_probs == pytest.approx([0.7321, 0.0922, 0.1757], abs=0.003)
    qqp_coefficients = [*np.diff(qqp_model.weights[0]), *np.diff(qqp_model.intercept)]
    assert qqp_coefficients == pytest.approx([3.3334, -1.6326], abs=0.01)
